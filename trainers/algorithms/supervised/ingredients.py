"""What a supervised run starts from."""

import attrs

from registry.schema import SupervisedConfig
from robots.datasets import Mixture
from trainers.algorithms.interface import PolicyIngredients
from trainers.data.batches import Batches
from trainers.inference.simulation.setup import Setup
from trainers.models.interface import ImitatingSpec


@attrs.frozen(kw_only=True)
class SupervisedIngredients(PolicyIngredients):
    """The ingredients of a supervised run. `setup` is None for a run that evaluates in no simulator."""

    config: SupervisedConfig
    model: ImitatingSpec
    data: Mixture
    setup: Setup | None

    def batches(self) -> Batches:
        """The run's batches. They are sent to the data workers, so the starting weights are left out of them."""
        return Batches(self.config, self.data, self.statistics.values, attrs.evolve(self.model, start=None))
