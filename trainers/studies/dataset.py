"""A config's training data, to look at from Python."""

from collections.abc import Sequence
from typing import Any

import attrs

import registry
from robots.errors import UserError
from robots.transforms import Sample
from trainers.core.batch import Arrays
from trainers.data.batches import Batches
from trainers.launch.preflight import Preflight, as_new


@attrs.frozen(repr=False)
class Samples(Sequence[Sample]):
    """The frames that a config trains on. An item is a frame as recorded: `state`, `actions`, `prompt` and `image`."""

    config: registry.TrainConfig
    _batches: Batches

    def __len__(self) -> int:
        return len(self._batches.training_rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._batches.training_rows[index].tolist()
        return [*map(self._batches.recorded, rows)] if isinstance(index, slice) else self._batches.recorded(rows)

    def __repr__(self) -> str:
        return f"Samples({self.config.name}: {len(self)} frames, and {len(self._batches.validation_rows)} held out)"

    def transformed(self, index: int) -> Sample:
        """A frame as the model is given it, without augmentation."""
        return self._batches.chain.forward(self[index])

    def batch(self, step: int) -> Arrays:
        """The very batch on which a run takes the step that follows `step` finished ones."""
        return self._batches.training(step, range(self.config.batch_size))


def dataset(config: registry.TrainConfig | str) -> Samples:
    """The frames that an imitation config, or the entry of that name, trains on.

    What is missing is downloaded or computed, apart from the starting weights.
    """
    config = registry.load(config) if isinstance(config, str) else config
    if "imitate" not in config.algorithm.needs:
        raise UserError(f"{config.name} learns from no recorded actions. Give a config that imitates.")
    ingredients: Any = Preflight(as_new(config, needs_weights=False), fetch=True).ingredients
    return Samples(ingredients.config, ingredients.batches())
