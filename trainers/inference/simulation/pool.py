"""Simulators in worker processes. One that crashes or hangs is replaced, and its episodes are replayed."""

import concurrent.futures
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, get_args

import attrs
import numpy as np

from robots.errors import DataError, UserError
from robots.sim import Outcome, Simulator, Transition
from robots.transforms.request import ReadRequest
from trainers.system.workers import WorkerError, Workers

log = logging.getLogger(__name__)

ATTEMPTS = 3

Ending = Outcome | Literal["lost"]
"""An episode is lost if its simulator failed in every attempt. That says nothing about the policy."""


@attrs.frozen(kw_only=True)
class Start:
    """Everything that decides how an episode begins.

    `state` is the index of one of the task's stored initial states.
    """

    task: int
    state: int
    seed: int
    filmed: bool = False


Command = Start | np.ndarray
"""What a simulator is told: to begin an episode, or to carry out actions [steps, width] until the episode ends."""


class Report(NamedTuple):
    """The result of one command.

    `steps`, `reward` and the highest `stage` cover that command alone. `request` is None once the episode has ended.
    """

    ending: Ending | None
    steps: int = 0
    reward: float = 0.0
    request: dict[str, Any] | None = None
    frames: Sequence[np.ndarray] = ()
    stage: int = 0


class Host:
    """The simulators of one process, by slot."""

    def __init__(self, make: Callable[[], Simulator]) -> None:
        self._make = make
        self._simulators: dict[int, Simulator] = {}
        self._filmed: dict[int, bool] = {}
        self._steps: dict[int, int] = {}

    def __call__(self, commands: Mapping[int, Command]) -> dict[int, Report]:
        return {slot: self._carry_out(slot, command) for slot, command in commands.items()}

    def _carry_out(self, slot: int, command: Command) -> Report:
        if slot not in self._simulators:
            self._simulators[slot] = self._make()
        simulator, outcome, steps, reward, frames, stage = self._simulators[slot], None, 0, 0.0, [], 0
        if isinstance(command, Start):
            simulator.reset(command.task, np.random.default_rng(command.seed), command.state)
            self._filmed[slot], self._steps[slot] = command.filmed, 0
            return Report(None, request=simulator.observe(), frames=[simulator.render()] if command.filmed else [])
        while outcome is None and steps < len(command):
            transition = _checked_step(simulator, command[steps])
            steps, reward, self._steps[slot] = steps + 1, reward + transition.reward, self._steps[slot] + 1
            outcome = transition.ending or ("failure" if self._steps[slot] == simulator.rules.max_steps else None)
            stage = max(stage, transition.stage)
            frames += [simulator.render()] if self._filmed[slot] else []
        return Report(outcome, steps, reward, None if outcome else simulator.observe(), frames, stage)


class _Process:
    """A `Host` in a worker process, which is restarted if it fails.

    Each call must have a command for all of its episodes that are under way.
    """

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
        restarts: The number of restarts so far.
        last_cause: The cause of the latest restart.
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
        """Wait for the reports of all stepping simulators, and add those of finished resets. Gives one at least."""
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
    """Shorten a traceback to its first line and its error."""
    first, *rest = cause.strip().splitlines()
    return f"{first} {rest[-1].rstrip('.')}." if rest else first


def try_out(make: Callable[[], Simulator]) -> list[str]:
    """Play one action, check the simulator against its suite, and give the tasks' instructions."""
    simulator = make()
    suite, instructions = simulator.suite, list(getattr(simulator, "instructions", ()))
    if len(instructions) != suite.num_tasks:
        raise UserError(
            f"The simulator {suite.name} has {len(instructions)} instructions, and its suite has num_tasks="
            f"{suite.num_tasks}. Give it a sequence `instructions` with a prompt for each task."
        )
    simulator.reset(0, np.random.default_rng(0))
    try:
        ReadRequest(suite.robot, [camera.slot for camera in suite.robot.cameras if camera.slot]).forward(
            simulator.observe()
        )
    except DataError as error:
        raise UserError(
            f"The simulator {suite.name} does not observe as the robot {suite.robot.name} does. {error}"
        ) from error
    _checked_step(simulator, np.zeros(len(suite.robot.actions)))
    return instructions


def _checked_step(simulator: Simulator, action: np.ndarray) -> Transition:
    result = simulator.step(action)
    if not (
        isinstance(result, Transition) and np.isfinite(result.reward) and result.outcome in (None, *get_args(Outcome))
    ):
        raise UserError(
            f"A step of the simulator {simulator.suite.name} gave {result!r:.200}. Return a robots.sim.Transition with "
            'a finite reward, and an outcome of "success", "failure" or None.'
        )
    return result
