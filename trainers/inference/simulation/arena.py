"""Plays episodes side by side, and asks a policy for all of them at once.

Each episode is dealt its slot beforehand, which is also its row in the policy's batch. The batch always has all rows.
So what an episode comes to does not depend on which others are ready, and none has to wait for another's reset.
"""

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from trainers.core.sharding import Team
from trainers.errors import RunFailedError, StepAbandoned
from trainers.inference.simulation.pool import ATTEMPTS, Command, Ending, Pool, Start, brief
from trainers.inference.simulation.setup import Setup
from trainers.system import signals, watchdog

_RUNS_PER_SLOT = 4


@attrs.define
class Episode:
    """One episode so far. `reward` is the sum over its steps, and `calls` counts the policy's answers.

    Attributes:
        stage: How many of the suite's stages it has reached.
        jumps: In an evaluation, how far the action moves at each change of chunk.
        had_no_answer: Whether it failed because an answer could not be decoded, or was not finite.
    """

    number: int
    start: Start
    ending: Ending | None = None
    steps: int = 0
    reward: float = 0.0
    calls: int = 0
    stage: int = 0
    had_no_answer: bool = False
    jumps: list[float] = attrs.Factory(list)
    frames: list[np.ndarray] = attrs.Factory(list)


class Turn(NamedTuple):
    """An episode that is waiting for the policy's answer to `request`."""

    episode: Episode
    request: dict[str, Any]


Act = Callable[[Sequence[Turn | None]], Sequence[np.ndarray | None]]
"""A function that gives the actions for each slot with a turn. None is an unusable answer, and counts as a failure."""


class Arena:
    """Plays episodes in a pool of simulators.

    All processes of a team play together, each on its share of the slots. `total` sums an array over the team.

    Attributes:
        waited: Seconds spent on simulators so far.
    """

    def __init__(self, setup: Setup, team: Team, total: Callable[[np.ndarray], np.ndarray]) -> None:
        self.setup, self._own, self._total = setup, team.share(setup.slots), total
        self.rows = max(1, len(self._own))
        processes = len(self._own) if setup.suite.heavy else setup.processes
        self._pool = Pool(setup.make, len(self._own), processes, setup.seconds)
        self.waited = 0.0

    @property
    def restarts(self) -> int:
        return self._pool.restarts

    def play(self, starts: Sequence[Start], act: Act, *, may_stop: bool = False) -> Iterator[Episode]:
        """Play the episodes of `starts`, and yield this process's own as each ends."""
        waiting = [
            collections.deque(numbers) for numbers in _dealt(starts, self.setup.slots)[self._own.start : self._own.stop]
        ]
        playing: dict[int, Episode] = {}
        commands: dict[int, Command] = {}
        lost_in_a_row = 0
        while True:
            for slot, numbers in enumerate(waiting):
                if numbers and slot not in playing:
                    playing[slot] = Episode(number := numbers.popleft(), starts[number])
                    commands[slot] = starts[number]
            began = time.perf_counter()
            self._pool.send(commands)
            reports = self._pool.receive(wait_for_resets=not self.setup.suite.heavy)
            self.waited += time.perf_counter() - began
            watchdog.progress()

            turns: list[Turn | None] = [None] * self.rows
            for slot, report in sorted(reports.items()):
                episode = playing[slot]
                episode.ending, episode.steps = report.ending, episode.steps + report.steps
                episode.reward, episode.stage = episode.reward + report.reward, max(episode.stage, report.stage)
                episode.frames += report.frames
                turns[slot] = Turn(episode, report.request) if report.request else None
            is_busy = any(waiting) or any(episode.ending is None for episode in playing.values())
            asks, goes_on, stops = self._total(np.array([any(turns), is_busy, may_stop and signals.stopping.is_set()]))
            if stops:
                raise StepAbandoned

            commands = {}
            for slot, (turn, actions) in enumerate(zip(turns, act(turns), strict=True) if asks else ()):
                if turn and actions is None:
                    turn.episode.ending, turn.episode.had_no_answer = "failure", True
                elif turn and actions is not None:
                    commands[slot], turn.episode.calls = actions, turn.episode.calls + 1
            for slot in [slot for slot, episode in playing.items() if episode.ending]:
                lost_in_a_row = lost_in_a_row + 1 if playing[slot].ending == "lost" else 0
                if lost_in_a_row >= min(len(starts), 2 * self.rows + 2):
                    raise RunFailedError(
                        f"The simulator has failed {ATTEMPTS} times on each of {lost_in_a_row} episodes in a row. "
                        f"{brief(self._pool.last_cause)}"
                    )
                yield playing.pop(slot)
            if not goes_on:
                return

    def close(self) -> None:
        self._pool.close()


def _dealt(starts: Sequence[Start], slots: int) -> list[list[int]]:
    """Deal the episodes to the slots, in a few runs for each.

    Runs are sorted by task, as a change of task is slow. A slot has several, as tasks differ in length.
    """
    by_task = np.argsort([start.task for start in starts], kind="stable")
    runs = np.array_split(by_task, min(len(starts), _RUNS_PER_SLOT * slots))
    return [[number for run in runs[slot::slots] for number in run.tolist()] for slot in range(slots)]
