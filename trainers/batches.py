"""The batch of any step, as a pure function of the config.

Data order, augmentation, noise and time depend on the seed, the step and a sample's place in the batch. So both
backends, any number of workers and any micro-batch see the same numbers, and resuming needs nothing but the step.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from registry.schema import TrainConfig
from robots.datasets import Dataset
from robots.norm_stats import NormStats
from robots.randomness import generator
from robots.tokenizers import Tokenizer
from robots.transforms import Sample
from robots.transforms.augment import augment
from trainers.data import model_chain, prompt_step, training_prompt
from trainers.pi0.architecture import Architecture
from trainers.pi0.inputs import BatchShape, FlowBatch, draw_noise_and_time, flow_batch, padded_length

log = logging.getLogger(__name__)


def batch_shape(config: TrainConfig, dataset: Dataset, tokenizer: Tokenizer) -> BatchShape:
    """The one shape of a run: the mapped cameras, and room for the longest prompt that its data can give."""
    step, limit = prompt_step(config.model, tokenizer), config.model.max_token_len
    prompts = {training_prompt(config.data, task) for task in dataset.tasks}
    most, longest = max((step.most_tokens(prompt, dataset.state.shape[1]), prompt) for prompt in prompts)
    if most > limit and (typical := len(step.encode(longest, np.zeros(dataset.state.shape[1])))) > limit:
        log.warning(
            "The prompt %r takes %d tokens and is cut to %d. Raise --model.max-token-len.", longest, typical, limit
        )
    return BatchShape(tuple(dataset.layout.cameras), padded_length(min(most, limit)), config.model.action_horizon)


def held_out_episodes(num_episodes: int, fraction: float, seed: int) -> np.ndarray:
    """The positions of the validation episodes: at least one, if any are asked for, and never all."""
    count = min(num_episodes - 1, max(1, round(fraction * num_episodes))) if fraction else 0
    return np.sort(generator(seed, "held-out episodes").permutation(num_episodes)[:count])


class Batches:
    def __init__(
        self, config: TrainConfig, dataset: Dataset, stats: NormStats, tokenizer: Tokenizer, shape: BatchShape
    ) -> None:
        self._config, self._dataset, self._shape = config, dataset, shape
        self._architecture = Architecture.from_config(config.model)
        self._chain = model_chain(config, stats, tokenizer)
        self._epoch, self._order = -1, np.arange(0)

        held_out = held_out_episodes(len(dataset.metadata.episodes), config.data.val_fraction, config.seed)
        is_held_out = np.isin(dataset.episode_of(np.arange(len(dataset))), held_out)
        self.training_rows, self.validation_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def rows(self, step: int, places: range) -> list[int]:
        """The dataset's rows at those places of a step's batch. Each epoch shows every training row once."""
        rows = []
        for place in places:
            epoch, offset = divmod(step * self._config.batch_size + place, len(self.training_rows))
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = generator(self._config.seed, "order", epoch).permutation(self.training_rows)
            rows.append(int(self._order[offset]))
        return rows

    def training(self, step: int, places: range) -> FlowBatch:
        generators = [generator(self._config.seed, "sample", step, place) for place in places]
        return self._batch(self.rows(step, places), generators, augmented=self._config.algorithm.augment)

    def validation(self, size: int) -> Iterator[tuple[FlowBatch, int]]:
        """The same held-out samples and noise every time, in batches of `size`, each with its count of real samples."""
        count = min(self._config.algorithm.val_samples, len(self.validation_rows))
        chosen = self.validation_rows[np.linspace(0, len(self.validation_rows) - 1, count).round().astype(int)]
        for start in range(0, count, size):
            rows = np.resize(chosen[start : start + size], size).tolist()
            generators = [generator(self._config.seed, "validation", row) for row in rows]
            yield self._batch(rows, generators, augmented=False), min(size, count - start)

    def _batch(self, rows: Sequence[int], generators: Sequence[np.random.Generator], *, augmented: bool) -> FlowBatch:
        samples = [self._chain.forward(self._read(row)) for row in rows]
        draws = [draw_noise_and_time(rng, samples[0]["actions"].shape) for rng in generators]
        if augmented:
            samples = [
                {**sample, "image": augment(sample["image"], rng)}
                for sample, rng in zip(samples, generators, strict=True)
            ]
        noise, time = map(np.array, zip(*draws, strict=True))
        return flow_batch(stack(samples), noise, time, self._shape, self._architecture)

    def _read(self, row: int) -> Sample:
        dataset = self._dataset
        return {
            "state": dataset.state[row],
            "actions": dataset.action_chunks(row, self._shape.action_horizon),
            "prompt": training_prompt(self._config.data, dataset.task(row)),
            "image": {slot: dataset.picture(key, row) for slot, key in dataset.layout.cameras.items()},
        }


def stack(samples: Sequence[Sample]) -> dict[str, Any]:
    """Samples as one batch."""
    return {
        key: (stack if isinstance(value, dict) else np.stack)([sample[key] for sample in samples])
        for key, value in samples[0].items()
    }
