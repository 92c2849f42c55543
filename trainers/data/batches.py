"""The batch of any step, as a pure function of the config.

Data order, augmentation, noise and time depend on the seed, the step and a sample's place in the batch. So both
backends, any number of workers and any micro-batch see the same numbers, and resuming needs nothing but the step.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from registry.schema import Pi0Config, SupervisedConfig
from robots.datasets import Mixture
from robots.norm_stats import NormStats
from robots.randomness import generator
from robots.tokenizers import Tokenizer
from robots.transforms import Sample
from robots.transforms.augment import augment
from trainers.backends.interface import TrainingBatch
from trainers.data.cache_filler import frame_caches
from trainers.data.chain import model_chain, model_prompts, prompt_room, training_prompt
from trainers.data.order import Order, held_out_episodes
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.fast_inputs import token_batch
from trainers.models.pi0.inputs import BatchShape, draw_noise_and_time, flow_batch, padded_length


def batch_shape(config: SupervisedConfig, data: Mixture, tokenizer: Tokenizer) -> BatchShape:
    """The one shape of a run: the mapped cameras, and room for the longest prompt that its data can give."""
    model, room = config.model, prompt_room(config, model_prompts(config.data, data), tokenizer)
    shape = BatchShape(data.slots, padded_length(room), model.action_horizon)
    if isinstance(model, Pi0Config):
        return shape
    # A prompt has a token for each joint at least. A number takes three at most, and the words around them 16.
    most = min(model.max_token_len - len(data.robot.state), 3 * model.action_horizon * model.action_dim + 16)
    return attrs.evolve(shape, action_tokens=padded_length(most))


class Batches:
    def __init__(
        self, config: SupervisedConfig, data: Mixture, stats: NormStats, tokenizer: Tokenizer, shape: BatchShape
    ) -> None:
        self._config, self._data, self._shape = config, data, shape
        self._architecture = Architecture.from_config(config.model)
        self._chain = model_chain(config, stats, tokenizer)
        self.frame_caches = frame_caches(config, data)

        training, validation = [], []
        for dataset, offset in zip(data.datasets, data.offsets, strict=False):
            held_out = held_out_episodes(len(dataset.metadata.episodes), config.data.val_fraction, config.seed)
            is_held_out = np.isin(dataset.episode_of(np.arange(len(dataset))), held_out)
            training.append(offset + np.flatnonzero(~is_held_out))
            validation.append(offset + np.flatnonzero(is_held_out))
        self._order, self._held_out = Order(training, data.weights, config.seed), validation
        self.training_rows, self.validation_rows = np.concatenate(training), np.concatenate(validation)

    def rows(self, step: int, places: range) -> list[int]:
        """The data's rows at those places of a step's batch."""
        return [self._order.row(step * self._config.batch_size + place) for place in places]

    def training(self, step: int, places: range) -> TrainingBatch:
        generators = [generator(self._config.seed, "sample", step, place) for place in places]
        return self._batch(self.rows(step, places), generators, augmented=self._config.algorithm.augment)

    def validation(self, size: int, places: range | None = None) -> Iterator[tuple[TrainingBatch, int]]:
        """The same held-out samples and noise every time, in batches of `size`, each with its count of real samples.

        Args:
            places: The part of each batch to prepare. The count is still that of the whole.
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
            yield self._batch(rows, generators, augmented=False), min(size, len(chosen) - start)

    def _batch(
        self, rows: Sequence[int], generators: Sequence[np.random.Generator], *, augmented: bool
    ) -> TrainingBatch:
        samples = [self._chain.forward(self._read(row)) for row in rows]
        draws = [draw_noise_and_time(rng, samples[0]["actions"].shape) for rng in generators]
        if augmented:
            samples = [
                {**sample, "image": augment(sample["image"], rng)}
                for sample, rng in zip(samples, generators, strict=True)
            ]
        if self._architecture.expert is None:
            return token_batch(stack(samples), self._shape, self._architecture)
        noise, time = map(np.array, zip(*draws, strict=True))
        return flow_batch(stack(samples), noise, time, self._shape, self._architecture)

    def _read(self, row: int) -> Sample:
        number, row = self._data.locate(row)
        dataset, horizon, settings = self._data.datasets[number], self._shape.action_horizon, self._config.algorithm
        pictures = {slot: self.frame_caches[number].picture(key, row) for slot, key in dataset.layout.cameras.items()}
        side = self._config.model.image_size

        counts = np.ones((horizon, self._config.model.action_dim), bool)
        if settings.mask_padded_steps:
            counts[dataset.episode_bounds[dataset.episode_of(row) + 1] - row :] = False
        if settings.mask_padded_dimensions:
            counts[:, dataset.actions.shape[1] :] = False
        return {
            "state": dataset.state[row],
            "actions": dataset.action_chunks(row, horizon),
            "action_mask": counts,
            "prompt": training_prompt(self._config.data, dataset.task(row)),
            "image": {
                slot: pictures[slot] if slot in pictures else np.zeros((side, side, 3), np.uint8)
                for slot in self._shape.cameras
            },
            "image_mask": {slot: slot in pictures for slot in self._shape.cameras},
        }


def stack(samples: Sequence[Sample]) -> dict[str, Any]:
    """Samples as one batch."""
    return {
        key: (stack if isinstance(value, dict) else np.stack)([sample[key] for sample in samples])
        for key, value in samples[0].items()
    }
