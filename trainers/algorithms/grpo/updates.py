"""A rollout's optimizer updates."""

import logging
import time
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from registry.schema import LanguageConfig
from robots.errors import abridged
from trainers.algorithms.grpo.answers import Group
from trainers.algorithms.grpo.targets import STATISTICS, Targets
from trainers.algorithms.rl.advantages import token_weights
from trainers.algorithms.rl.updates import summarize
from trainers.algorithms.training import LearnerTraining
from trainers.core.batch import Metrics
from trainers.core.sharding import Team
from trainers.models.generation import Packed, Reference
from trainers.system import watchdog

log = logging.getLogger(__name__)

Place = tuple[int, int]
"""A prompt of the rollout, and one of its responses."""


@attrs.frozen(kw_only=True)
class Rollout:
    """One step's groups, with the `lengths` and `advantages` [prompts, responses] that all processes know."""

    groups: Sequence[Group]
    lengths: np.ndarray
    advantages: np.ndarray


@attrs.define
class _MicroBatch:
    packed: Packed
    targets: Targets


@attrs.frozen(kw_only=True)
class Updater:
    """Turns a rollout into the updates of a training's learner."""

    training: LearnerTraining
    reference: Reference | None
    micro_batch_tokens: int

    @property
    def config(self) -> LanguageConfig:
        return self.training.config

    @property
    def team(self) -> Team:
        return self.training.placement.team

    def run(self, rollout: Rollout, step: int) -> Metrics:
        algorithm, start, training = self.config.algorithm, time.perf_counter(), self.training
        updates = [
            self._micro_batches(rollout, number) for number in range(len(rollout.groups) // algorithm.update_prompts)
        ]
        # In the very first update the weights are still those that sampled, so it is its own old policy.
        for batch in watchdog.paced(_all(updates[algorithm.passes_per_rollout == 1 :])):
            old = training.learner.served.call("log_probs", batch.packed, temperature=algorithm.temperature)
            batch.targets = batch.targets._replace(old_log_prob=old)
        scored = time.perf_counter()
        if self.reference:
            found = self.reference.log_probs([batch.packed for batch in _all(updates)], algorithm.temperature)
            for batch, log_prob in zip(_all(updates), found, strict=True):
                batch.targets = batch.targets._replace(reference_log_prob=log_prob)
        referred = time.perf_counter()

        # The tokens' weights make the team's losses add up to an update's, and a learner takes their mean.
        results = [
            training.update(step, [(batch.packed, batch.targets) for batch in batches], training.placement.devices)
            for batches in updates * algorithm.passes_per_rollout
        ]
        names: Sequence[str] = ()
        if failed := [number % len(updates) for number, result in enumerate(results) if not result.was_applied]:
            names = [
                group.name
                for group in rollout.groups[failed[0] * algorithm.update_prompts :][: algorithm.update_prompts]
            ]
            log.debug("Prompts: %s.", "; ".join(names))
        metrics, sums = summarize(results, f", first with {abridged(names, 3)}")
        metrics |= {"trained_tokens": sums["tokens"]} | {
            name: sums[name] / max(1, sums["tokens"]) for name in STATISTICS
        }
        if not algorithm.kl_coef:
            del metrics["kl"]
        return metrics | {
            "old_log_prob_seconds": scored - start,
            "reference_seconds": referred - scored,
            "update_seconds": time.perf_counter() - referred,
        }

    def _micro_batches(self, rollout: Rollout, number: int) -> list[_MicroBatch]:
        """This process's micro-batches of one update.

        Every process gets as many as the one with most, since each micro-batch is a turn of gathering the weights.
        """
        algorithm = self.config.algorithm
        rows = slice(number * algorithm.update_prompts, (number + 1) * algorithm.update_prompts)
        weights = np.zeros(rollout.lengths.shape)
        weights[rows] = token_weights(rollout.lengths[rows], algorithm.aggregation, algorithm.max_response_tokens)
        plans = [
            self._grouped(rollout, [row for row in range(rows.start, rows.stop) if rollout.groups[row].owner == rank])
            for rank in range(self.team.size)
        ]
        batches = [_micro_batch(rollout, places, weights) for places in plans[self.team.rank]]
        return batches + [_idle() for _ in range(max(map(len, plans)) - len(batches))]

    def _grouped(self, rollout: Rollout, prompts: Sequence[int]) -> list[list[Place]]:
        """Group responses into micro-batches, longest first, so that sequences of like length meet."""
        algorithm = self.config.algorithm
        lengths = {
            (prompt, response): len(rollout.groups[prompt].prompt) + int(rollout.lengths[prompt, response])
            for prompt in prompts
            for response in range(algorithm.responses_per_prompt)
            if self._matters(rollout.advantages[prompt, response])
        }
        groups: list[list[Place]] = []
        room = 0
        for place in sorted(lengths, key=lambda place: -lengths[place]):
            if not groups or len(groups[-1]) == room:
                groups.append([])
                room = min(
                    max(1, self.micro_batch_tokens // lengths[place]), self.config.micro_batch_size or len(lengths)
                )
            groups[-1].append(place)
        return groups

    def _matters(self, advantage: float) -> bool:
        """Whether a response has to be trained on. Without an advantage, it adds only to the KL and entropy terms."""
        return bool(advantage or self.config.algorithm.kl_coef or self.config.algorithm.entropy_coef)


def _micro_batch(rollout: Rollout, places: Sequence[Place], weights: np.ndarray) -> _MicroBatch:
    completions = [rollout.groups[prompt].completions[response] for prompt, response in places]
    index, lengths = tuple(np.transpose(places)), [len(completion.tokens) for completion in completions]
    return _MicroBatch(
        Packed.of(
            [(rollout.groups[prompt].prompt, own.tokens) for (prompt, _), own in zip(places, completions, strict=True)]
        ),
        Targets(
            advantage=rollout.advantages[index].repeat(lengths).astype(np.float32),
            weight=weights[index].repeat(lengths).astype(np.float32),
            sampled_log_prob=np.concatenate([completion.log_probs for completion in completions]),
            old_log_prob=None,
            reference_log_prob=None,
        ),
    )


def _idle() -> _MicroBatch:
    tokens, nothing = np.zeros(2, np.int64), np.zeros(4, np.float32)
    return _MicroBatch(Packed.of([(tokens, tokens)] * 2), Targets(nothing, nothing, nothing, None, None))


def _all(updates: Sequence[Sequence[_MicroBatch]]) -> Iterator[_MicroBatch]:
    return (batch for batches in updates for batch in batches)
