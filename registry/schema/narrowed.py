"""Names for `TrainConfig` whose sections have narrower types, for code that handles only some kinds."""

from typing import TYPE_CHECKING, cast

import attrs

from registry.schema.algorithms.grpo import GRPO
from registry.schema.algorithms.robot_grpo import RobotGRPO
from registry.schema.algorithms.supervised import Supervised
from registry.schema.data.episodes import EpisodeData
from registry.schema.data.prompts import Prompts
from registry.schema.fields import ConfigError
from registry.schema.models.interface import PolicyConfig
from registry.schema.train import TrainConfig

if TYPE_CHECKING:

    @attrs.frozen(kw_only=True)
    class RobotConfig(TrainConfig):
        """A config of a robot policy."""

        model: PolicyConfig
        data: EpisodeData

    @attrs.frozen(kw_only=True)
    class SupervisedConfig(RobotConfig):
        """A config that trains a robot policy by imitation."""

        algorithm: Supervised

    @attrs.frozen(kw_only=True)
    class RobotGRPOConfig(RobotConfig):
        """A config that trains a robot policy by GRPO."""

        algorithm: RobotGRPO

    @attrs.frozen(kw_only=True)
    class LanguageConfig(TrainConfig):
        """A config that trains a language model by GRPO."""

        data: Prompts
        algorithm: GRPO

else:
    RobotConfig = SupervisedConfig = RobotGRPOConfig = LanguageConfig = TrainConfig


def for_robots(config: TrainConfig) -> RobotConfig:
    """Return the config with the type `RobotConfig`. Raises `ConfigError` if its model is no robot policy."""
    if "act" not in config.model.offers:
        raise ConfigError(f"{config.name} trains a language model, and this is for robot policies. Give one of those.")
    return cast(RobotConfig, config)
