"""Records a simulator's scripted expert, in several processes."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.progress import MofNCompleteColumn

from registry.user_code import blaming
from robots.datasets.writer import Recording
from robots.errors import UserError
from robots.sim import Simulator
from robots.sim.record import Demonstrator, write_demonstrations
from robots.suites import Suite
from trainers.core.pointers import class_of
from trainers.system import console, watchdog
from trainers.system.workers import Workers

_FAILURES_IN_A_ROW = 50
_ROUND = 256  # attempts whose results may wait for the writer

Attempts = Callable[[range], Iterable[Recording | None]]


def expert_of(suite: Suite) -> type[Simulator]:
    """The suite's simulator, if it has an expert and can run on this machine."""
    kind = class_of(suite.simulator, Simulator)
    if kind.expert_action is Simulator.expert_action:
        raise UserError(f"{suite.name} has no scripted expert to record. Pass --data.repo-id with a recording.")
    if problems := list(kind.problems()):
        raise UserError(*problems)
    return kind


def record(suite: Suite, root: Path, episodes: int, *, processes: int, seed: int = 0, failures: bool = False) -> None:
    """Write the expert's first successful episodes as a dataset, which does not depend on the number of `processes`.

    Args:
        processes: 0 plays in this process.
        failures: Whether failed episodes are kept too.
    """
    play = Demonstrator(expert_of(suite), suite, seed, failures)
    with _players(play, processes) as attempts, console.progress_bar(MofNCompleteColumn()) as bar:
        kept = bar.track(_kept(attempts, episodes, suite), total=episodes, description=f"Recording {suite.name}")
        write_demonstrations(root, iter(kept), suite.robot)


@contextlib.contextmanager
def _players(play: Demonstrator, processes: int) -> Iterator[Attempts]:
    def here(number: int) -> Recording | None:
        with blaming(f"The simulator {play.suite.name}"):
            return play(number)

    def apart(numbers: range) -> Iterator[Recording | None]:
        futures = collections.deque(map(workers.submit, numbers))
        return (futures.popleft().result() for _ in numbers)

    if processes:
        with contextlib.closing(Workers(play, processes, role="Simulator")) as workers:
            yield apart
    else:
        yield lambda numbers: map(here, numbers)


def _kept(attempts: Attempts, missing: int, suite: Suite) -> Iterator[Recording]:
    numbers, failures = range(0), 0
    while missing:
        numbers = range(numbers.stop, numbers.stop + min(missing, _ROUND))
        for recording in watchdog.paced(attempts(numbers)):
            failures = 0 if recording else failures + 1
            if failures == _FAILURES_IN_A_ROW:
                raise UserError(f"The expert of {suite.name} has failed {failures} times in a row. Mend it.")
            if recording:
                missing -= 1
                yield recording
