"""The exceptions by which a run that has started ends early. A refused run raises a `robots.UserError`."""

import signal


class RunFailedError(RuntimeError):
    """The run failed for a known reason, such as a full disk, a damaged video or a loss that is not finite."""


class DivergedError(RunFailedError):
    """The loss or the gradient is not finite for too many steps in a row, or the weights are not finite."""


class NoBatchError(RunFailedError):
    """A step's data could not be loaded. The step has not begun, so the state can still be saved."""


class TeamWithoutBatchError(NoBatchError):
    """One process has no batch, and its whole team knows: none of them has begun the step."""


class StalledError(RunFailedError):
    """Some phase of the run has made no progress for too long."""


class WorkersLostError(RunFailedError):
    """A Ray worker has died, and all have been started anew. They hold no state."""


class LockLostError(RunFailedError):
    """Another process trains in the run's folder now, so this one must not write there."""


class SkippedUpdate(Exception):  # noqa: N818
    """A step's loss or gradient was not finite. The step counts, and the weights are as they were."""


class StepAbandoned(Exception):  # noqa: N818
    """A long step or evaluation has given way to a signal, before it changed anything."""


class Stopped(Exception):  # noqa: N818
    """A signal ended the run early, after it was saved."""

    def __init__(self, received: signal.Signals, step: int) -> None:
        super().__init__(f"Stopped by {received.name} after saving step {step}. Pass --resume to continue.")
        self.exit_status, self.step = 128 + received, step
