"""The batch of any step, as a pure function of the config.

Data order, augmentation, noise and time depend on the seed, the step and a sample's place in the batch. So both
backends, any number of workers and any micro-batch see the same numbers, and resuming needs nothing but the step.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from registry.schema import SupervisedConfig
from robots.datasets import Mixture
from robots.errors import DamagedPictureError, DataError
from robots.norm_stats import NormStats
from robots.randomness import generator
from robots.transforms import Chain, Sample
from robots.transforms.augment import augment
from trainers.core.batch import Arrays, Batch, BatchShape, stack
from trainers.data.action_error import spreads
from trainers.data.cache_filler import frame_caches
from trainers.data.chain import action_space, seen_robot, training_prompt
from trainers.data.damage import Damage
from trainers.data.order import Order
from trainers.data.split import is_held_out
from trainers.system import host

BLANK_SIDE = 224
"""The side of the black picture that stands in for a missing one, where the model has no size of its own."""

_ATTEMPTS = 100

T = TypeVar("T")


class Learning(Protocol):
    """What batches need of the model that learns from them. `trainers.models.interface` explains each member."""

    @property
    def shape(self) -> BatchShape: ...
    @property
    def picture_size(self) -> int | None: ...
    def picture_shape(self, slot: str) -> tuple[int, int] | None: ...
    def chain(self, stats: NormStats) -> Chain: ...
    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample: ...
    def with_draws(self, sample: Sample, rng: np.random.Generator, count: int) -> Sample: ...
    def collate(self, batch: Batch) -> Arrays: ...


class Frame(NamedTuple):
    """A held-out frame.

    Attributes:
        observation: What the model is given, after the chain.
        actions: The recorded chunk in the robot's units, up to the end of its episode.
        place: The dataset's position, the episode's number, and the frame's number in it.
    """

    observation: Sample
    actions: np.ndarray
    place: tuple[int, int, int]


class Batches:
    """The training and validation batches of a supervised run."""

    def __init__(self, config: SupervisedConfig, data: Mixture, stats: NormStats, model: Learning) -> None:
        self._config, self._data, self._model = config, data, model
        self.chain = Chain(*action_space(config.data).steps, model.chain(stats))
        may_resize = all(map(model.picture_shape, model.shape.cameras))
        self.frame_caches = frame_caches(config, data, model.picture_size if may_resize else None)
        self._action_width = len(seen_robot(config.data).actions)

        marks = list(zip(is_held_out(config, data), data.offsets, strict=False))
        training = [offset + np.flatnonzero(~marked) for marked, offset in marks]
        validation = [offset + np.flatnonzero(marked) for marked, offset in marks]
        self._order, self._held_out = Order(training, data.weights, config.seed), validation
        self.training_rows, self.validation_rows = np.concatenate(training), np.concatenate(validation)

    @functools.cached_property
    def held_out_actions(self) -> np.ndarray:
        """The recorded action of every held-out frame."""
        return self._all_actions()[self.validation_rows]

    @functools.cached_property
    def spreads(self) -> np.ndarray:
        """What each joint's error is divided by in `val_action_error`."""
        return spreads(self.held_out_actions, self._all_actions())

    def rows(self, step: int, places: range) -> list[int]:
        """The data's rows for the given `places` of a step's batch."""
        return [self._order.row(step * self._config.batch_size + place) for place in places]

    def training(self, step: int, places: range) -> Arrays:
        return self.training_with_damage(step, places)[0]

    def training_with_damage(self, step: int, places: range) -> tuple[Arrays, Damage]:
        """The batch, and the rows that others stand in for because a picture does not decode."""
        host.keep_freed_memory()
        generators, damage = [generator(self._config.seed, "sample", step, place) for place in places], Damage()
        samples = [
            self._sound(functools.partial(self._sample, at=(step, place)), row, self.training_rows, damage, step)
            for row, place in zip(self.rows(step, places), places, strict=True)
        ]
        return self._batch(samples, generators, is_trained_on=True), damage

    def validation(
        self, size: int, places: range | None = None, damage: Damage | None = None
    ) -> Iterator[tuple[Arrays, int]]:
        """The same held-out samples and noise every time, in batches of `size`, each with its count of real samples.

        Args:
            places: The part of each batch to prepare. The count is still that of the whole.
            damage: Receives the rows that others stand in for.
        """
        damage = {} if damage is None else damage
        for rows, real in self.validation_rows_by(size, places):
            generators = [generator(self._config.seed, "validation", row) for row in rows]
            samples = [self._sound(self._sample, row, self.validation_rows, damage) for row in rows]
            yield self._batch(samples, generators, is_trained_on=False), real

    def validation_rows_by(self, size: int, places: range | None = None) -> Iterator[tuple[list[int], int]]:
        """The rows of `validation`'s batches, each with its count of real samples."""
        total = min(self._config.algorithm.val_samples, len(self.validation_rows))
        shares = self._data.weights if self._config.data.weights else self._held_out_shares()
        chosen = np.concatenate(
            [
                rows[np.linspace(0, len(rows) - 1, max(1, round(total * share))).round().astype(int)]
                for rows, share in zip(self._held_out, shares, strict=True)
                if len(rows)
            ]
        )
        for start in range(0, len(chosen), size):
            rows = np.resize(chosen[start : start + size], size)[places or slice(None)].tolist()
            yield rows, min(size, len(chosen) - start)

    def recorded(self, row: int) -> Sample:
        """A row before the chain, with its chunk of actions."""
        number, own = self._data.locate(row)
        actions = self._data.datasets[number].action_chunks(own, self._model.shape.action_horizon)
        return {**self._observation(row), "actions": actions}

    def held_out_frame(self, row: int, damage: Damage) -> Frame:
        return self._sound(self._frame, row, self.validation_rows, damage)

    def _held_out_shares(self) -> np.ndarray:
        """Under a pinned split, the frames that are evaluated do not depend on how many are trained on."""
        is_pinned = self._config.data.split_seed is not None or self._config.data.val_episodes
        return np.array([*map(len, self._held_out)]) / len(self.validation_rows) if is_pinned else self._data.weights

    def _all_actions(self) -> np.ndarray:
        return np.concatenate([dataset.actions for dataset in self._data.datasets])

    def _batch(
        self, plain: Sequence[Sample], generators: Sequence[np.random.Generator], *, is_trained_on: bool
    ) -> Arrays:
        samples, settings = [], self._config.algorithm
        for own, rng in zip(plain, generators, strict=True):
            sample = self._model.with_noise(own, rng)
            if is_trained_on and settings.augment:
                sample = {**sample, "image": augment(sample["image"], rng)}
            if is_trained_on and (draws := settings.noise_draws or 1) > 1:  # last, so that the rest stays as it is
                sample = self._model.with_draws(sample, rng, draws)
            samples.append(sample)
        return self._model.collate(stack(samples))

    def _sound(self, read: Callable[[int], T], row: int, others: np.ndarray, damage: Damage, step: int = 0) -> T:
        """Read the row, or if a picture of it is damaged, one of `others`, drawn from the seed."""
        for attempt in range(_ATTEMPTS):
            try:
                return read(row)
            except DamagedPictureError as error:
                damage[row] = cause = str(error)
                row = int(generator(self._config.seed, "stand-in", step, row, attempt).choice(others))
        raise DataError(f"{_ATTEMPTS} frames in a row, drawn at random, have a damaged picture. The last: {cause}")

    def _sample(self, row: int, at: tuple[int, int] | None = None) -> Sample:
        """A row after the chain, with an `action_mask` that says which of its actions count in the loss.

        Args:
            at: The step and the place in its batch at which the row is trained on.
        """
        (number, own), settings = self._data.locate(row), self._config.algorithm
        dataset, rng = self._data.datasets[number], None
        if at and self._config.data.transforms:
            rng = generator(self._config.seed, "transforms", *at)
        sample = self.chain.forward(self.recorded(row), rng)
        counts = np.ones(sample["actions"].shape, bool)
        if settings.mask_padded_steps:
            counts[dataset.episode_bounds[dataset.episode_of(own) + 1] - own :] = False
        if settings.mask_padded_dimensions:
            counts[:, self._action_width :] = False
        return {**sample, "action_mask": counts}

    def _frame(self, row: int) -> Frame:
        number, own = self._data.locate(row)
        dataset = self._data.datasets[number]
        position, frame = dataset.locate(own)
        actions = dataset.actions[own : dataset.episode_bounds[position + 1]][: self._model.shape.action_horizon]
        return Frame(self.chain.forward(self._observation(row)), actions, (number, dataset.indices[position], frame))

    def _observation(self, row: int) -> Sample:
        number, row = self._data.locate(row)
        dataset, cameras = self._data.datasets[number], self._model.shape.cameras
        blank = functools.partial(np.zeros, (*[self._model.picture_size or BLANK_SIDE] * 2, 3), np.uint8)
        read = functools.partial(self.frame_caches[number].picture, row=row)
        return {
            "state": dataset.state[row],
            "prompt": training_prompt(self._config.data, dataset.task(row)),
            "image": {slot: read(dataset.cameras[slot]) if slot in dataset.cameras else blank() for slot in cameras},
            "image_mask": {slot: slot in dataset.cameras for slot in cameras},
        }
