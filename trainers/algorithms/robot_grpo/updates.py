"""A rollout's optimizer updates.

Every episode has a place for each chunk up to the step limit. The places are shuffled and dealt to the updates, and an
update's loss is the mean over its places. Those after an episode's end, and those of flat groups, would add 0 to it,
so the model never sees them.
"""

import logging
import math
import time
from collections.abc import Sequence

import attrs
import numpy as np

from registry.schema import RobotGRPOConfig
from robots.randomness import generator
from trainers.algorithms.robot_grpo.backend import SUMS, Decisions, RobotLearner, Targets
from trainers.algorithms.robot_grpo.credit import action_weights
from trainers.algorithms.robot_grpo.rollout import Rollout
from trainers.backends.placement import Placement
from trainers.backends.update import apply_if_finite
from trainers.core.leaves import Leaf
from trainers.errors import SkippedUpdate
from trainers.models.pi0.inputs import join
from trainers.runs.tally import Metrics
from trainers.system import watchdog

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Updater:
    learner: RobotLearner
    trained: Sequence[Leaf]
    config: RobotGRPOConfig
    micro_batch_size: int
    placement: Placement

    def run(self, rollout: Rollout, step: int) -> Metrics:
        settings, start = self.config.algorithm, time.perf_counter()
        results = [
            self._update(rollout, places, self.config.lr_schedule.learning_rate(step))
            for number in range(settings.passes_per_rollout)
            for places in np.array_split(
                generator(self.config.seed, "chunk order", step, number).permutation(
                    len(rollout.lengths) * settings.max_calls
                ),
                settings.updates_per_pass(self.config.batch_size),
            )
        ]
        good = [result for result in results if result is not None]
        if len(good) < len(results):
            cause = f"The loss or the gradient was not finite in {len(results) - len(good)} update(s)."
            if not good:
                raise SkippedUpdate(cause)
            log.warning("%s Those were skipped.", cause)

        sums = dict(zip((*SUMS, "grad_norm"), np.sum(good, axis=0).tolist(), strict=True))
        chunks = -(-rollout.lengths[rollout.advantages != 0] // settings.actions_per_call)
        metrics = {name: sums[name] / len(good) for name in ("loss", "grad_norm")} | {
            "trained_chunks": int(chunks.sum())
        }
        if sums["ratios"]:
            metrics["approx_kl"] = sums["log_prob_drop"] / sums["numbers"]
            metrics |= {"clip_fraction": sums["clipped"] / sums["ratios"], "ratio": sums["ratio"] / sums["ratios"]}
        return metrics | {"update_seconds": time.perf_counter() - start}

    def _update(self, rollout: Rollout, places: np.ndarray, learning_rate: float) -> np.ndarray | None:
        """`SUMS` and the gradient's norm, or None if it was not finite."""
        settings, size = self.config.algorithm, self.micro_batch_size
        episodes, calls = np.divmod(places, settings.max_calls)
        is_own = np.isin(episodes, list(rollout.chunks)) & (
            calls * settings.actions_per_call < rollout.lengths[episodes]
        )
        own = np.stack([episodes, calls], axis=1)[is_own].tolist()
        # Every process takes as many turns as the one with most, since each is a turn of gathering the weights.
        turns = math.ceil(max(self.placement.gather([len(own)])) / size)
        pending = [
            self.learner.reinforce(*self._micro_batch(rollout, own[turn * size :][:size], len(places)), settings)
            for turn in watchdog.paced(range(turns))
        ]
        own_sums = sum((np.array(sums.tolist()) for sums in pending), np.zeros(len(SUMS)))
        sums = self.placement.total(own_sums)
        grad_norm = self.learner.norm("gradient", self.trained)
        applied = apply_if_finite(
            self.learner, sums[0], grad_norm, learning_rate, self.config.optimizer.clip_gradient_norm
        )
        return np.append(sums, grad_norm) if applied else None

    def _micro_batch(self, rollout: Rollout, own: Sequence[Sequence[int]], places: int) -> tuple[Decisions, Targets]:
        """On an accelerator it is filled up, so that there is one shape to compile."""
        settings = self.config.algorithm
        size = self.micro_batch_size if self.placement.device.is_accelerator else max(1, len(own))
        chunks = [rollout.chunks[episode][call] for episode, call in own]
        decisions, log_probs = join(chunks + [rollout.filler] * (size - len(own)))
        targets = Targets(
            log_probs, np.zeros(size, np.float32), np.zeros((size, settings.actions_per_call), np.float32)
        )
        for row, (episode, call) in enumerate(own):
            targets.advantage[row] = rollout.advantages[episode]
            targets.weight[row] = action_weights(rollout.lengths[episode], settings)[call] / places
        return decisions, targets
