"""Scores responses. A reward function that crashes or hangs costs one response its score, and nothing more."""

import enum
import functools
import math
import numbers
import signal
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from registry.schema import GRPO
from trainers.algorithms.rl import rewards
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


class Scorer:
    """Scores responses with a reward function.

    A function that may take long runs in worker processes, which an alarm ends. That works from any thread, and in any
    code.
    """

    def __init__(self, reward: rewards.Reward, algorithm: GRPO, processes: int) -> None:
        self._reward, self._algorithm, self._processes = reward, algorithm, max(1, processes)
        self._workers: Workers[Score] | None = None

    def score(self, responses: Sequence[str], examples: Sequence[Example]) -> list[Score]:
        pairs = list(zip(responses, examples, strict=True))
        if all(self._is_quick(example) for example in examples):
            return [_score(self._reward, self._algorithm, *pair) for pair in pairs]
        if self._workers is None:
            function = functools.partial(_score_in_time, self._reward, self._algorithm)
            self._workers = Workers(function, self._processes, replace_dead=True)
        scores = []
        for pending in watchdog.paced([self._workers.submit(*pair) for pair in pairs]):
            try:
                scores.append(pending.result())
            except WorkerError as error:
                late = error.status == -signal.SIGALRM
                cause = f"it took over {self._algorithm.reward_seconds:g} s" if late else str(error)
                scores.append(Score(self._algorithm.reward_wrong, Outcome.CRASHED, cause))
        return scores

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _is_quick(self, example: Example) -> bool:
        reward = rewards.BUILT_IN[example.reward] if self._reward is rewards.by_format else self._reward
        return reward in (rewards.gsm8k, rewards.leading_integer)


def _score_in_time(reward: rewards.Reward, algorithm: GRPO, response: str, example: Example) -> Score:
    if reward in (rewards.by_format, rewards.boxed_math) and rewards.last_box(response):
        _load_math_verify()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, algorithm.reward_seconds)
    try:
        return _score(reward, algorithm, response, example)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _load_math_verify() -> None:
    """Import math-verify before the clock starts: that takes seconds, which are not the response's fault."""
    import math_verify  # noqa: F401


def _score(reward: rewards.Reward, algorithm: GRPO, response: str, example: Example) -> Score:
    right, wrong = algorithm.reward_right, algorithm.reward_wrong
    try:
        result = reward(response, example)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Score(wrong, Outcome.CRASHED, f"{error!r} at {frame.filename}:{frame.lineno}")
    if result is None:
        return Score(wrong, Outcome.UNPARSED)
    if isinstance(result, bool | np.bool_):
        return Score(right, Outcome.RIGHT) if result else Score(wrong, Outcome.WRONG)
    if not (isinstance(result, numbers.Real) and math.isfinite(result)):
        return Score(wrong, Outcome.CRASHED, f"it returned {result!r:.100}, not a bool, a finite number or None")
    return Score(float(result), Outcome.RIGHT if result >= right else Outcome.WRONG)
