"""PPO's value head: its weights, the advantages that it gives, and its updates."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from trainers.algorithms.rl.updates import summarize
from trainers.algorithms.robot_grpo import sizes
from trainers.algorithms.robot_grpo.rollout import Rollout
from trainers.algorithms.training import LearnerTraining
from trainers.backends.interface import Blueprint, Objective
from trainers.backends.update import update
from trainers.core.batch import Array, Metrics
from trainers.core.leaves import Init, Leaf, fresh_weights

METRICS = ("value_loss", "value_grad_norm", "explained_variance")

_ON_TORCH = "trainers.algorithms.ppo.on_torch"


class Targets(NamedTuple):
    """What the value head's objective is given for each chunk."""

    features: Array  # float32 [B, F]
    old_value: Array  # float32 [B]
    target: Array  # float32 [B]
    weight: Array  # float32 [B]


@attrs.frozen(kw_only=True)
class ValuedRollout(Rollout):
    """A rollout with, for each of this process's episodes, the value, target and advantage of each chunk [3, calls]."""

    estimates: dict[int, np.ndarray]

    def advantage(self, episode: int, call: int) -> float:
        return self.estimates[episode][2, call]


def gae(rewards: np.ndarray, values: np.ndarray, discount: float, gae_lambda: float) -> np.ndarray:
    """The generalised advantage estimate of each chunk of an episode. Nothing follows its end, even by a time limit."""
    advantages = rewards + discount * np.append(values[1:], 0) - values
    for call in reversed(range(len(advantages) - 1)):
        advantages[call] += discount * gae_lambda * advantages[call + 1]
    return advantages


def leaves_for(widths: Sequence[int]) -> list[Leaf]:
    """The leaves of a head whose input and hidden layers have those `widths`, drawn as RLinf's are."""
    leaves = []
    for number, (inputs, outputs) in enumerate(itertools.pairwise([*widths, 1]), 1):
        init = Init("normal", math.sqrt(2 / outputs) if number < len(widths) else 0.02)
        leaves.append(Leaf(name=f"value_head/{number}/kernel", slice_shape=(inputs, outputs), init=init))
        leaves.append(Leaf(name=f"value_head/{number}/bias", slice_shape=(outputs,), init=Init("constant", 0.0)))
    return leaves


class Critic:
    """The value head of a training. It reads the features that the policy gave in the rollout."""

    def __init__(self, training: LearnerTraining, feature_width: int) -> None:
        self._config: Any = training.config
        self._placement, widths = training.placement, (feature_width, *self._config.algorithm.value_widths)
        blueprint = Blueprint(
            leaves=leaves_for(widths),
            builder=f"{_ON_TORCH}:ValueHead",
            architecture=widths,
            dtype="float32",
            options=self._placement.options(self._config, recompute=False),
        )
        updates = sizes.sizes(self._config)["updates_per_step"]
        self._learner = training.load_other(
            "critic", blueprint, fresh_weights(self._config.seed), updates_per_step=updates
        )

    def judge(self, rollout: Rollout) -> ValuedRollout:
        """Give each chunk its advantage, standardised over the chunks of the whole team."""
        settings, episodes = self._config.algorithm, sorted(rollout.chunks)
        chunks = [chunk for episode in episodes for chunk in rollout.chunks[episode]]
        values = self._learner.served.call("values", _features([*chunks, rollout.filler]))[:-1].astype(np.float64)
        ends = np.cumsum([len(rollout.chunks[episode]) for episode in episodes], dtype=int)
        advantages = np.concatenate(
            [np.zeros(0)]
            + [
                gae(rollout.rewards[episode], own, settings.discount, settings.gae_lambda)
                for episode, own in zip(episodes, np.split(values, ends), strict=False)
            ]
        )
        (mean, variance), (_, spread) = self._moments(advantages), self._moments(values + advantages)
        estimates = np.stack([values, values + advantages, (advantages - mean) / (math.sqrt(variance) + 1e-5)])
        metrics = rollout.metrics | ({"explained_variance": 1 - variance / spread} if spread else {})
        by_episode = dict(zip(episodes, np.split(estimates, ends, axis=1), strict=False))
        return ValuedRollout(
            **attrs.asdict(attrs.evolve(rollout, metrics=metrics), recurse=False), estimates=by_episode
        )

    def learn(self, rollout: ValuedRollout, shares: Iterable[tuple[list[list[int]], int]], step: int) -> Metrics:
        """Take the updates of a step, on the same `shares` of the chunks as the policy's."""
        config, settings, schedule = self._config, self._config.algorithm, self._config.lr_schedule
        rate = settings.value_lr * (
            schedule.learning_rate(step) / schedule.peak_lr if hasattr(schedule, "peak_lr") else 1
        )
        how = {
            "weight": self._placement.devices,
            "learning_rate": rate,
            "max_norm": config.optimizer.clip_gradient_norm,
        }

        def targets(own: list[list[int]], places: int) -> Targets:
            """The chunks' targets, and a last row that weighs nothing, as a process may have no chunk."""
            rows = [
                (*rollout.estimates[episode][:2, call], settings.max_episode_steps / rollout.lengths[episode] / places)
                for episode, call in own
            ]
            chunks = [*(rollout.chunks[episode][call] for episode, call in own), rollout.filler]
            return Targets(_features(chunks), *np.array([*rows, (0, 0, 0)], np.float32).T)

        objective = Objective(f"{_ON_TORCH}:objective", settings)
        metrics, _ = summarize(
            [update(self._learner, objective, [targets(*share)], self._placement, **how) for share in shares]
        )
        return {f"value_{name}": value for name, value in metrics.items()}

    def _moments(self, values: np.ndarray) -> tuple[float, float]:
        """The mean and the unbiased variance of the team's values."""
        count, total = self._placement.total(np.array([len(values), values.sum()]))
        (squares,) = self._placement.total(np.array([np.square(values - total / count).sum()]))
        return total / count, squares / max(1, count - 1)


def _features(chunks: Sequence[Any]) -> np.ndarray:
    return np.concatenate([chunk.features for chunk in chunks])
