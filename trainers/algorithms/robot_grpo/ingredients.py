"""What GRPO on a robot policy starts from."""

import attrs

from registry.schema import RobotGRPOConfig
from trainers.algorithms.interface import PolicyIngredients
from trainers.inference.simulation.setup import Setup
from trainers.models.interface import ExploringSpec


@attrs.frozen(kw_only=True)
class RobotGRPOIngredients(PolicyIngredients):
    """The ingredients of GRPO on a robot policy. `setup` describes the simulators that it plays in."""

    config: RobotGRPOConfig
    model: ExploringSpec
    setup: Setup
