"""What a supervised run starts from."""

import hashlib
from typing import Any

import attrs

from registry.schema import SupervisedConfig
from robots.datasets import Mixture
from trainers.algorithms.interface import PolicyIngredients
from trainers.data.batches import Batches
from trainers.data.split import held_out_episodes
from trainers.inference.simulation.setup import Setup
from trainers.models.interface import ImitatingSpec


@attrs.frozen(kw_only=True)
class SupervisedIngredients(PolicyIngredients):
    """The ingredients of a supervised run. `setup` is None for a run that evaluates in no simulator."""

    config: SupervisedConfig
    model: ImitatingSpec
    data: Mixture
    setup: Setup | None

    def identify(self) -> dict[str, Any]:
        """The usual entries, with the held-out episodes and a digest of what the validation metrics are taken on."""
        (own, *others), batches = held_out_episodes(self.config, self.data), self.batches()
        found: dict[str, Any] = (
            super().identify() | {"val_episodes": own} | ({"extra_val_episodes": others} if others else {})
        )
        if self.config.data.holds_out:
            content = batches.held_out_actions.tobytes() + (batches.spreads > 0).tobytes()
            found["data"] |= {"held_out": hashlib.sha256(content).hexdigest()[:32]}
        return found

    def batches(self) -> Batches:
        """The run's batches. They are sent to the data workers, so the starting weights are left out of them."""
        return Batches(self.config, self.data, self.statistics.values, attrs.evolve(self.model, start=None))
