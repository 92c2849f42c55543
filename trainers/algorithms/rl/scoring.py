"""Scores responses. A reward function that crashes or hangs costs one response its score, and nothing more."""

import enum
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from registry.schema import GRPO
from registry.user_code import place_of
from trainers.algorithms.rl import rewards
from trainers.algorithms.rl.reward_file import RewardFile
from trainers.data.interface import Example
from trainers.system import watchdog
from trainers.system.workers import WorkerError, Workers


class Outcome(enum.IntEnum):
    """How a response was judged."""

    RIGHT = 0
    WRONG = 1
    UNPARSED = 2
    CRASHED = 3


class Score(NamedTuple):
    """A response's reward and outcome."""

    reward: float
    outcome: Outcome
    cause: str = ""  # of a crash
    parts: Mapping[str, float] = {}  # the other numbers of a reward that returns a dict


class Scorer:
    """Scores responses with a reward function.

    A call that may take long runs in a worker process, which is ended with its children when the time is up.
    """

    def __init__(self, reward: rewards.Reward, algorithm: GRPO, processes: int) -> None:
        self._reward, self._algorithm, self._processes = reward, algorithm, max(1, processes)
        self._score = functools.partial(_score, reward, algorithm)
        self._workers: Workers[Score] | None = None

    def score(self, responses: Sequence[str], examples: Sequence[Example]) -> list[Score]:
        pairs = zip(responses, examples, strict=True)
        started = [self._score(*pair) if self._is_quick(*pair) else self._submit(*pair) for pair in pairs]
        return [score if isinstance(score, Score) else self._await(score) for score in watchdog.paced(started)]

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _is_quick(self, response: str, example: Example) -> bool:
        reward = rewards.applied(self._reward, example)
        if find := rewards.finder(reward):
            return not find(response)
        return reward in (rewards.gsm8k, rewards.leading_integer)

    def _submit(self, response: str, example: Example) -> Future[Score]:
        self._workers = self._workers or Workers(
            self._score,
            self._processes,
            role="Reward",
            replace_dead=True,
            seconds=self._algorithm.reward_seconds,
            set_up=functools.partial(_load, self._reward),
        )
        return self._workers.submit(response, example)

    def _await(self, pending: Future[Score]) -> Score:
        try:
            return pending.result()
        except WorkerError as error:
            return Score(self._algorithm.reward_wrong, Outcome.CRASHED, str(error).rstrip("."))


def _load(reward: rewards.Reward) -> None:
    """Import what the reward needs before the clock starts: that takes seconds, which are not the response's fault."""
    if isinstance(reward, RewardFile):
        _ = reward.function
    elif reward is rewards.by_format or rewards.finder(reward):
        import math_verify  # noqa: F401


def _score(reward: rewards.Reward, algorithm: GRPO, response: str, example: Example) -> Score:
    try:
        result = reward(response, example)
    except Exception as error:
        place = place_of(error)
        return Score(algorithm.reward_wrong, Outcome.CRASHED, f"{error!r}{f' at {place}' * bool(place)}")
    if not (isinstance(result, Mapping) and "score" in result):
        return _judged(result, algorithm)
    score = _judged(result["score"], algorithm)
    parts = {str(name): float(value) for name, value in result.items() if name != "score" and _is_number(value)}
    if "acc" in parts and score.outcome in (Outcome.RIGHT, Outcome.WRONG):  # verl's name for being right
        score = score._replace(outcome=Outcome.RIGHT if parts["acc"] >= 1 else Outcome.WRONG)
    return score._replace(parts=parts)


def _judged(result: Any, algorithm: GRPO) -> Score:
    right, wrong = algorithm.reward_right, algorithm.reward_wrong
    if result is None:
        return Score(wrong, Outcome.UNPARSED)
    if isinstance(result, bool | np.bool_):
        return Score(right, Outcome.RIGHT) if result else Score(wrong, Outcome.WRONG)
    if not _is_number(result):
        expected = "a bool, a finite number, None, or a dict with one as its 'score'"
        return Score(wrong, Outcome.CRASHED, f"it returned {result!r:.100}, not {expected}")
    return Score(float(result), Outcome.RIGHT if result >= right else Outcome.WRONG)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
