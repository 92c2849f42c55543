"""The ways in which a run that has started ends early. One that is refused raises a `robots.UserError`."""

import signal


class RunFailedError(RuntimeError):
    """The run failed for a known reason, such as a full disk, a damaged video or a loss that is not finite."""


class Stopped(Exception):  # noqa: N818
    """A signal ended the run early, after it was saved."""

    def __init__(self, received: signal.Signals, step: int) -> None:
        super().__init__(f"Stopped by {received.name} after saving step {step}. Pass --resume to continue.")
        self.exit_status = 128 + received
