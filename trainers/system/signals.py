"""Turns a signal into a request that the loop answers between steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

stopping = threading.Event()
"""Is set while the run wants to stop, for a step that can be given up sooner than finished."""


@attrs.define
class StopRequest:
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
    """Signals that are ignored, as under `nohup`, stay so. Off the main thread, Python allows no handlers.

    Args:
        forward: Is called with each signal, for a process that leaves the work, and the stopping, to a child.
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
