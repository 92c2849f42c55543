"""Simulators in worker processes. One that crashes or hangs is replaced, and its episodes are replayed."""

import concurrent.futures
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

from robots.sim import Outcome, Simulator
from trainers.errors import RunFailedError
from trainers.system.workers import WorkerError, Workers

log = logging.getLogger(__name__)

ATTEMPTS = 3

Ending = Outcome | Literal["lost"]
"""An episode is lost if its simulator failed in every attempt. That says nothing about the policy."""


@attrs.frozen(kw_only=True)
class Start:
    """All that decides how an episode begins. `state` is one of the task's stored ones."""

    task: int
    state: int
    seed: int
    filmed: bool = False


Command = Start | np.ndarray
"""To begin an episode, or to carry out actions [steps, width] until it ends."""


class Report(NamedTuple):
    """`request` is None once the episode has ended."""

    ending: Ending | None
    steps: int = 0
    request: dict[str, Any] | None = None
    frames: Sequence[np.ndarray] = ()


class Host:
    """The simulators of one process, by slot."""

    def __init__(self, make: Callable[[], Simulator]) -> None:
        self._make = make
        self._simulators: dict[int, Simulator] = {}
        self._filmed: dict[int, bool] = {}

    def __call__(self, commands: Mapping[int, Command]) -> dict[int, Report]:
        return {slot: self._carry_out(slot, command) for slot, command in commands.items()}

    def _carry_out(self, slot: int, command: Command) -> Report:
        if slot not in self._simulators:
            self._simulators[slot] = self._make()
        simulator, outcome, steps, frames = self._simulators[slot], None, 0, []
        if isinstance(command, Start):
            simulator.reset(command.task, np.random.default_rng(command.seed), command.state)
            self._filmed[slot] = command.filmed
            return Report(None, 0, simulator.observe(), [simulator.render()] if command.filmed else [])
        while outcome is None and steps < len(command):
            outcome, steps = simulator.step(command[steps]), steps + 1
            frames += [simulator.render()] if self._filmed[slot] else []
        return Report(outcome, steps, None if outcome else simulator.observe(), frames)


class _Process:
    """A host in a worker. Each call must have a command for all of its episodes that are under way."""

    def __init__(self, make: Callable[[], Simulator], seconds: float) -> None:
        self._host, self._seconds = Host(make), seconds
        self._worker = Workers(self._host, 1, role="Simulator")
        self._history: dict[int, list[Command]] = {}
        self._failures: dict[int, int] = {}
        self._closed = False
        self.causes: list[str] = []

    def __call__(self, commands: Mapping[int, Command]) -> dict[int, Report]:
        for slot, command in commands.items():
            if isinstance(command, Start):
                self._history[slot], self._failures[slot] = [], 0
            self._history[slot].append(command)
        reports, scripts = dict[int, Report](), {slot: [command] for slot, command in commands.items()}
        while scripts:
            try:
                for turn in range(max(map(len, scripts.values()))):
                    now = {slot: script[turn] for slot, script in scripts.items() if turn < len(script)}
                    reports |= self._worker.submit(now).result(self._seconds)
                break
            except (WorkerError, TimeoutError) as error:
                self._restart(str(error) or f"A simulator gave no answer within {self._seconds:g} s.")
            for slot in scripts:
                self._failures[slot] += 1
                reports[slot] = Report("lost")
            scripts = {slot: self._history[slot] for slot in scripts if self._failures[slot] < ATTEMPTS}
        return reports

    def close(self) -> None:
        self._closed = True
        self._worker.close()

    def _restart(self, cause: str) -> None:
        if self._closed:
            raise concurrent.futures.CancelledError
        self.causes.append(cause)
        self._worker.close()
        self._worker = Workers(self._host, 1, role="Simulator")


class Pool:
    """`slots` simulators, spread over so many processes. With none, they run in this one and are not restarted.

    Attributes:
        restarts: So far.
        last_cause: Of the latest.
    """

    def __init__(self, make: Callable[[], Simulator], slots: int, processes: int, seconds: float) -> None:
        self._own = Host(make)
        self._processes = [_Process(make, seconds) for _ in range(min(slots, processes))]
        self._threads = ThreadPoolExecutor(max(1, len(self._processes)))
        self._stepping: set[Future[dict[int, Report]]] = set()
        self._resetting: set[Future[dict[int, Report]]] = set()
        self.restarts, self.last_cause = 0, ""

    def send(self, commands: Mapping[int, Command]) -> None:
        hosts: Sequence[Callable[..., dict[int, Report]]] = self._processes or [self._own]
        for number, host in enumerate(hosts):
            if own := {slot: command for slot, command in commands.items() if slot % len(hosts) == number}:
                only_resets = all(isinstance(command, Start) for command in own.values())
                (self._resetting if only_resets else self._stepping).add(self._threads.submit(host, own))

    def receive(self, *, wait_for_resets: bool) -> dict[int, Report]:
        """The reports of all that were stepping, and of the others that are ready, but of one at least."""
        concurrent.futures.wait(self._stepping | (self._resetting if wait_for_resets else set()))
        ready, self._resetting = concurrent.futures.wait(
            self._stepping | self._resetting, return_when=concurrent.futures.FIRST_COMPLETED
        )
        self._stepping = set()
        for process in self._processes:
            while process.causes:
                self.restarts, self.last_cause = self.restarts + 1, process.causes.pop(0)
                log.debug("%s", self.last_cause)
                log.warning("%s It was restarted.", brief(self.last_cause))
        return {slot: report for future in ready for slot, report in future.result().items()}

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:  # one may have been restarting
            process.close()


def brief(cause: str) -> str:
    """Of a traceback, the error."""
    first, *rest = cause.strip().splitlines()
    return f"{first} {rest[-1].rstrip('.')}." if rest else first


def try_out(make: Callable[[], Simulator], seconds: float) -> list[str]:
    """Play one action in a worker, and give the tasks' instructions. A broken installation may hang."""

    def attempt() -> list[str]:
        simulator = make()
        simulator.reset(0, np.random.default_rng(0))
        simulator.observe()
        simulator.step(np.zeros(len(simulator.robot.actions)))
        return list(simulator.instructions)

    with contextlib.closing(Workers(attempt, 1, role="Simulator")) as worker:
        try:
            return worker.submit().result(seconds)
        except TimeoutError:
            raise RunFailedError(f"The simulator did not start within {seconds:g} s.") from None
