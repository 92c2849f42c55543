"""Ends a run that hangs, and reports what it was doing.

Code marks what it is doing with `phase`. A thread's innermost phase is timed from its last sign of progress.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import attrs

from trainers.errors import StalledError

log = logging.getLogger(__name__)

T = TypeVar("T")

_INTERRUPT = signal.SIGURG  # ignored by default, so one that comes late does no harm
_GRACE_SECONDS = 15


@attrs.define
class _Phase:
    name: str
    ticks: int = 0  # not a time, so that a job which was suspended does not seem to have hung


_current: dict[int, _Phase] = {}


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark what this thread does during the block. `name` completes the message "No progress while ..."."""
    thread = threading.get_ident()
    outer, _current[thread] = _current.get(thread), _Phase(name)
    try:
        yield
    finally:
        if outer:
            _current[thread] = _Phase(outer.name)
        else:
            del _current[thread]


def progress() -> None:
    """Tell the watchdog that this thread has made progress, which restarts the clock of its phase."""
    if current := _current.get(threading.get_ident()):
        current.ticks = 0


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, and report progress to the watchdog for each."""
    for item in items:
        progress()
        yield item


class Watchdog:
    """Warns at half of the deadline. At the deadline it dumps all stacks and raises `StalledError` in the main thread.

    A thread that hangs in native code hears no exception, so after a grace period the process is ended.

    Attributes:
        before_exit: A function that is called with the error just before the process is ended.
    """

    def __init__(self, deadline_seconds: float | None) -> None:
        self.before_exit: Callable[[StalledError], object] = lambda error: None
        self._deadline = deadline_seconds
        self._error: StalledError | None = None
        self._ended = threading.Event()
        self._on_main_thread = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> "Watchdog":
        if self._on_main_thread:
            self._handler_before = signal.signal(_INTERRUPT, self._interrupt)
        if self._deadline:
            threading.Thread(target=self._watch, args=(self._deadline,), name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._on_main_thread:
            signal.signal(_INTERRUPT, self._handler_before or signal.SIG_DFL)

    def _watch(self, deadline: float) -> None:
        limit = max(10, round(deadline))
        while not self._ended.wait(deadline / limit):
            for current in list(_current.values()):
                current.ticks += 1
                if current.ticks == limit // 2 + 1:
                    log.warning("No progress for %g s while %s.", deadline / 2, current.name)
                elif current.ticks > limit:
                    self._fail(
                        StalledError(
                            f"No progress for {deadline:g} s while {current.name}. If that can take so long, pass a "
                            "larger --stall-seconds."
                        )
                    )
                    return

    def _fail(self, error: StalledError) -> None:
        report = f"{error}\n{_stacks()}"
        log.error("%s", report)
        with contextlib.suppress(OSError):
            print(report, file=sys.stderr, flush=True)
        self._error = error
        if self._on_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
        if not self._ended.wait(_GRACE_SECONDS):
            threading.Timer(_GRACE_SECONDS, os._exit, (1,)).start()  # it may be the disk that hangs
            self.before_exit(error)
            os._exit(1)

    def _interrupt(self, *_: Any) -> None:
        if error := self._error:
            self._error = None
            raise error


def _stacks() -> str:
    """Format the stacks of all other threads. `faulthandler` would omit their names, and writes only to a file."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
