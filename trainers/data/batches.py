"""The batch of any step, as a pure function of the config.

Data order, augmentation, noise and time depend on the seed, the step and a sample's place in the batch. So both
backends, any number of workers and any micro-batch see the same numbers, and resuming needs nothing but the step.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from registry.schema import SupervisedConfig
from robots.datasets import Mixture
from robots.errors import DamagedPictureError, DataError
from robots.norm_stats import NormStats
from robots.randomness import generator
from robots.transforms import Chain, Sample
from robots.transforms.augment import augment
from trainers.core.batch import Arrays, Batch, BatchShape, stack
from trainers.data.cache_filler import frame_caches
from trainers.data.chain import action_space, training_prompt
from trainers.data.damage import Damage
from trainers.data.order import Order, held_out_episodes

BLANK_SIDE = 224
"""The side of the black picture that stands in for a missing one, where the model has no size of its own."""

_ATTEMPTS = 100


class Learning(Protocol):
    """What batches need of the model that learns from them. `trainers.models.interface` explains each member."""

    @property
    def shape(self) -> BatchShape: ...
    @property
    def picture_size(self) -> int | None: ...
    def chain(self, stats: NormStats) -> Chain: ...
    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample: ...
    def collate(self, batch: Batch) -> Arrays: ...


class Batches:
    """The training and validation batches of a supervised run."""

    def __init__(self, config: SupervisedConfig, data: Mixture, stats: NormStats, model: Learning) -> None:
        self._config, self._data, self._model = config, data, model
        self._chain = Chain(action_space(config.data), model.chain(stats))
        self.frame_caches = frame_caches(config, data, model.picture_size)

        training, validation = [], []
        for dataset, offset in zip(data.datasets, data.offsets, strict=False):
            held_out = held_out_episodes(len(dataset.indices), config.data.val_fraction, config.seed)
            is_held_out = np.isin(dataset.episode_of(np.arange(len(dataset))), held_out)
            training.append(offset + np.flatnonzero(~is_held_out))
            validation.append(offset + np.flatnonzero(is_held_out))
        self._order, self._held_out = Order(training, data.weights, config.seed), validation
        self.training_rows, self.validation_rows = np.concatenate(training), np.concatenate(validation)

    def rows(self, step: int, places: range) -> list[int]:
        """The data's rows for the given `places` of a step's batch."""
        return [self._order.row(step * self._config.batch_size + place) for place in places]

    def training(self, step: int, places: range) -> Arrays:
        return self.training_with_damage(step, places)[0]

    def training_with_damage(self, step: int, places: range) -> tuple[Arrays, Damage]:
        """The batch, and the rows that others stand in for because a picture does not decode."""
        generators, damage = [generator(self._config.seed, "sample", step, place) for place in places], Damage()
        samples = [self._sound(row, self.training_rows, damage, step) for row in self.rows(step, places)]
        return self._batch(samples, generators, augmented=self._config.algorithm.augment), damage

    def validation(
        self, size: int, places: range | None = None, damage: Damage | None = None
    ) -> Iterator[tuple[Arrays, int]]:
        """The same held-out samples and noise every time, in batches of `size`, each with its count of real samples.

        Args:
            places: The part of each batch to prepare. The count is still that of the whole.
            damage: Receives the rows that others stand in for.
        """
        total = min(self._config.algorithm.val_samples, len(self.validation_rows))
        chosen = np.concatenate(
            [
                rows[np.linspace(0, len(rows) - 1, max(1, round(total * weight))).round().astype(int)]
                for rows, weight in zip(self._held_out, self._data.weights, strict=True)
                if len(rows)
            ]
        )
        for start in range(0, len(chosen), size):
            rows = np.resize(chosen[start : start + size], size)[places or slice(None)].tolist()
            generators = [generator(self._config.seed, "validation", row) for row in rows]
            samples = [self._sound(row, self.validation_rows, {} if damage is None else damage) for row in rows]
            yield self._batch(samples, generators, augmented=False), min(size, len(chosen) - start)

    def _batch(self, plain: Sequence[Sample], generators: Sequence[np.random.Generator], *, augmented: bool) -> Arrays:
        samples = []
        for own, rng in zip(plain, generators, strict=True):
            sample = self._model.with_noise(own, rng)
            samples.append({**sample, "image": augment(sample["image"], rng)} if augmented else sample)
        return self._model.collate(stack(samples))

    def _sound(self, row: int, others: np.ndarray, damage: Damage, step: int = 0) -> Sample:
        """The row's sample, or if a picture of it is damaged, that of one of `others`, drawn from the seed."""
        for attempt in range(_ATTEMPTS):
            try:
                return self._sample(row)
            except DamagedPictureError as error:
                damage[row] = cause = str(error)
                row = int(generator(self._config.seed, "stand-in", step, row, attempt).choice(others))
        raise DataError(f"{_ATTEMPTS} frames in a row, drawn at random, have a damaged picture. The last: {cause}")

    def _sample(self, row: int) -> Sample:
        """A row after the chain, with an `action_mask` that says which of its actions count in the loss."""
        number, row = self._data.locate(row)
        dataset, shape, settings = self._data.datasets[number], self._model.shape, self._config.algorithm
        blank = np.zeros((*[self._model.picture_size or BLANK_SIDE] * 2, 3), np.uint8)
        read = functools.partial(self.frame_caches[number].picture, row=row)
        sample = self._chain.forward(
            {
                "state": dataset.state[row],
                "actions": dataset.action_chunks(row, shape.action_horizon),
                "prompt": training_prompt(self._config.data, dataset.task(row)),
                "image": {
                    slot: read(dataset.cameras[slot]) if slot in dataset.cameras else blank for slot in shape.cameras
                },
                "image_mask": {slot: slot in dataset.cameras for slot in shape.cameras},
            }
        )
        counts = np.ones(sample["actions"].shape, bool)
        if settings.mask_padded_steps:
            counts[dataset.episode_bounds[dataset.episode_of(row) + 1] - row :] = False
        if settings.mask_padded_dimensions:
            counts[:, dataset.actions.shape[1] :] = False
        return {**sample, "action_mask": counts}
