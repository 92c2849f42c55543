"""Turns a signal into a request that the loop answers between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class StopRequest:
    received: signal.Signals | None = None

    def _handle(self, number: int, _frame: Any) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.received = signal.Signals(number)


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Signals that are ignored, as under `nohup`, stay so. Off the main thread, Python allows no handlers."""
    request = StopRequest()
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        number for number in _SIGNALS if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    before = {number: signal.signal(number, request._handle) for number in handled}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
