"""A rollout's optimizer updates.

Every episode has a place for each chunk up to the step limit. The places are shuffled and dealt to the updates, and an
update's loss is the mean over its places. Those after an episode's end, and those of flat groups, would add 0 to it,
so the model never sees them.
"""

import math
import time
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from registry.schema import RobotGRPOConfig
from robots.randomness import generator
from trainers.algorithms.rl.updates import summarize
from trainers.algorithms.robot_grpo.credit import Targets, action_weights
from trainers.algorithms.robot_grpo.rollout import Rollout
from trainers.algorithms.training import LearnerTraining
from trainers.backends.update import Update
from trainers.core.batch import Arrays, Metrics, join


@attrs.frozen(kw_only=True)
class Updater:
    """Turns a rollout into the updates of a training's learner."""

    training: LearnerTraining
    micro_batch_size: int

    @property
    def config(self) -> RobotGRPOConfig:
        return self.training.config

    def shares(self, rollout: Rollout, step: int) -> Iterator[tuple[list[list[int]], int]]:
        """For each update, the episode and call of each of this process's chunks, and the number of all its places."""
        settings = self.config.algorithm
        for number in range(settings.passes_per_rollout):
            order = generator(self.config.seed, "chunk order", step, number).permutation(
                len(rollout.lengths) * settings.max_calls
            )
            for places in np.array_split(order, settings.updates_per_pass(self.config.batch_size)):
                episodes, calls = np.divmod(places, settings.max_calls)
                is_own = np.isin(episodes, list(rollout.chunks)) & (
                    calls * settings.actions_per_call < rollout.lengths[episodes]
                )
                yield np.stack([episodes, calls], axis=1)[is_own].tolist(), len(places)

    def run(self, rollout: Rollout, step: int) -> Metrics:
        settings, start = self.config.algorithm, time.perf_counter()
        results = [self._update(rollout, own, places, step) for own, places in self.shares(rollout, step)]
        metrics, sums = summarize(results)
        chunks = -(-rollout.lengths[rollout.advantages != 0] // settings.actions_per_call)
        metrics["trained_chunks"] = int(chunks.sum())
        if sums["ratios"]:
            metrics["approx_kl"] = sums["log_prob_drop"] / sums["numbers"]
            metrics |= {"clip_fraction": sums["clipped"] / sums["ratios"], "ratio": sums["ratio"] / sums["ratios"]}
        return metrics | {"update_seconds": time.perf_counter() - start}

    def _update(self, rollout: Rollout, own: Sequence[Sequence[int]], places: int, step: int) -> Update:
        size = self.micro_batch_size
        # Every process takes as many turns as the one with most, since each is a turn of gathering the weights.
        turns = math.ceil(max(self.training.placement.gather([len(own)])) / size)
        batches = (self._micro_batch(rollout, own[turn * size :][:size], places) for turn in range(turns))
        # The actions' weights make the team's losses add up to an update's, and a learner takes their mean.
        return self.training.update(step, batches, self.training.placement.devices)

    def _micro_batch(self, rollout: Rollout, own: Sequence[Sequence[int]], places: int) -> tuple[Arrays, Targets]:
        """One micro-batch of chunks.

        On an accelerator it is padded to full size, so that there is one shape to compile.
        """
        settings = self.config.algorithm
        size = self.micro_batch_size if self.training.placement.device.is_accelerator else max(1, len(own))
        chunks = [rollout.chunks[episode][call] for episode, call in own]
        decisions, log_probs, _ = join(chunks + [rollout.filler] * (size - len(own)))
        targets = Targets(
            log_probs, np.zeros(size, np.float32), np.zeros((size, settings.actions_per_call), np.float32)
        )
        for row, (episode, call) in enumerate(own):
            targets.advantage[row] = rollout.advantage(episode, call)
            targets.weight[row] = action_weights(rollout.lengths[episode], settings)[call] / places
        return decisions, targets
