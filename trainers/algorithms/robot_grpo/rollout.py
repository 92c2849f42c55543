"""One step's episodes, and the part of them that is worth an update."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from registry.schema import RobotGRPOConfig
from robots.randomness import generator
from trainers.algorithms.robot_grpo import credit
from trainers.core.batch import Arrays, Batch, Metrics, copy_of_row
from trainers.data.order import Order
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena, Turn
from trainers.inference.simulation.evaluation import requests_of, usable_actions
from trainers.inference.simulation.pool import Start
from trainers.models.interface import Attempts


class Chunk(NamedTuple):
    """One call of the policy, as a batch of one. Its pictures are uint8."""

    decisions: Arrays
    log_probs: np.ndarray
    features: np.ndarray | None = None


@attrs.frozen(kw_only=True)
class Rollout:
    """One step's episodes.

    All processes know every episode's length and advantage. Each has the chunks of its own episodes that have an
    advantage.

    Attributes:
        filler: Any chunk, to pad a batch with.
        rewards: For the episodes of `chunks`, the reward of each chunk.
    """

    lengths: np.ndarray
    advantages: np.ndarray
    chunks: dict[int, list[Chunk]]
    filler: Chunk
    metrics: Metrics
    rewards: dict[int, np.ndarray] = attrs.Factory(dict)

    def advantage(self, episode: int, call: int) -> float:
        return self.advantages[episode]


@attrs.frozen(kw_only=True)
class Collector:
    """Plays a step's episodes. `explorer` gives each row a generator of its own, and `total` sums over the team.

    Attributes:
        credit: Gives the advantages for the returns of a group. An episode without one is not kept.
    """

    config: RobotGRPOConfig
    arena: Arena
    policy: Policy
    explorer: Callable[[Batch, Sequence[np.random.Generator]], Attempts]
    total: Callable[[np.ndarray], np.ndarray]
    credit: Callable[[np.ndarray, Any], np.ndarray] = credit.advantages

    def starts(self, step: int) -> list[Start]:
        """The start of each episode of a step. A group's episodes follow each other, and begin alike."""
        settings, suite, seed = self.config.algorithm, self.arena.setup.suite, self.config.seed
        groups, choices = (
            settings.episodes_per_step // settings.group_size,
            suite.num_tasks * (suite.stored_states or 1),
        )
        order, starts = Order([np.arange(choices)], np.ones(1), seed), []
        for group in range(step * groups, (step + 1) * groups):
            rng = generator(seed, "training episode", group)
            choice = order.row(group) if settings.start_order == "shuffled" else int(rng.integers(choices))
            state, task = divmod(choice, suite.num_tasks)
            starts += [Start(task=task, state=state, seed=int(rng.integers(2**63)))] * settings.group_size
        return starts

    def collect(self, step: int) -> Rollout:
        settings, arena, size = self.config.algorithm, self.arena, self.config.algorithm.group_size
        began, waited, restarts = time.perf_counter(), arena.waited, arena.restarts
        chunks: dict[int, list[Chunk]] = collections.defaultdict(list)
        earned: dict[int, list[float]] = collections.defaultdict(list)  # by each episode before each of its chunks
        latest: list[Chunk] = []

        def act(turns: Sequence[Turn | None]) -> list[np.ndarray | None]:
            places = [(turn.episode.number, turn.episode.calls) if turn else () for turn in turns]
            batch = self.policy.batch_of(requests_of(turns, self.policy))
            attempts = self.explorer(
                batch, [generator(self.config.seed, "exploring", step, *place) for place in places]
            )
            rows = Chunk(attempts.decisions, attempts.log_probs, attempts.features)
            latest[:] = latest or [copy_of_row(rows, 0)]
            for row, turn in enumerate(turns):
                if turn:
                    chunks[turn.episode.number].append(copy_of_row(rows, row))
                    earned[turn.episode.number].append(turn.episode.reward)
            outputs = [
                {"state": state, "actions": own} for state, own in zip(batch["state"], attempts.actions, strict=True)
            ]
            return usable_actions(self.policy, turns, outputs, settings.actions_per_call)

        table = np.zeros((5, settings.episodes_per_step))
        ended, successes, lengths, rewards, unusable = table  # a lost episode has ended with a length of 0
        noise = settings.reward_noise * generator(self.config.seed, "reward noise", step).standard_normal(len(ended))

        def judge(group: int) -> np.ndarray:
            """The advantages of a group. The chunks of episodes that have nothing to teach are freed."""
            members = np.arange(group * size, (group + 1) * size)
            returns = np.where(lengths[members] > 0, settings.reward_coef * rewards[members] + noise[members], np.nan)
            advantages = self.credit(returns, settings)
            for number in members[advantages == 0]:
                chunks.pop(number, None)
            return advantages

        for episode in arena.play(self.starts(step), act, may_stop=True):
            length = 0 if episode.ending == "lost" else max(1, episode.steps)
            table[:, episode.number] = 1, episode.ending == "success", length, episode.reward, episode.had_no_answer
            if ended.reshape(-1, size)[episode.number // size].all():
                judge(episode.number // size)
        table[...] = self.total(table)
        advantages = np.stack([judge(group) for group in range(len(ended) // size)])

        played, simulating = lengths > 0, arena.waited - waited
        metrics = {
            "reward": (settings.reward_coef * rewards)[played].mean(),
            "rollout_success_rate": successes[played].mean(),
            "episode_steps": lengths[played].mean(),
            "flat_group_share": 1 - advantages.any(axis=1).mean(),
            "lost_episodes": (~played).sum(),
            "simulator_restarts": self.total(np.array([arena.restarts - restarts]))[0],
            "simulation_seconds": simulating,
            "sampling_seconds": time.perf_counter() - began - simulating,
        }
        if unusable.any():
            metrics["unusable_rollout_answers"] = unusable.sum()
        returns = settings.reward_coef * rewards + noise
        return Rollout(
            rewards={own: np.diff(settings.reward_coef * np.array(earned[own]), append=returns[own]) for own in chunks},
            lengths=lengths.astype(int),
            advantages=advantages.ravel(),
            chunks=chunks,
            filler=latest[0],
            metrics={name: float(value) for name, value in metrics.items()},
        )
