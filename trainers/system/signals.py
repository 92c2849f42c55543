"""Turns a signal such as Ctrl-C into a request to stop, which the training loop answers between steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

stopping = threading.Event()
"""This event is set once a stop is requested. A long step watches it, so that it can give up early."""


@attrs.define
class StopRequest:
    """Records in `received` the signal that asked the run to stop, if one has come."""

    _forward: Callable[[int], object] | None
    received: signal.Signals | None = None

    def _handle(self, number: int, _frame: Any) -> None:
        if self._forward:
            self._forward(number)
        elif number == self.received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.received = signal.Signals(number)
        stopping.set()


@contextlib.contextmanager
def stop_requests(forward: Callable[[int], object] | None = None) -> Iterator[StopRequest]:
    """Catch the stop signals while the block runs, and record them in the `StopRequest` that is yielded.

    Signals that are ignored, as under `nohup`, stay ignored. Off the main thread, Python lets none be caught.

    Args:
        forward: A function to call with each signal, for a process whose child does the work and the stopping.
    """
    request = StopRequest(forward)
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        number for number in _SIGNALS if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    before = {number: signal.signal(number, request._handle) for number in handled}
    try:
        yield request
    finally:
        stopping.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
