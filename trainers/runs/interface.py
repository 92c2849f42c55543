"""What the loop needs of a way of training."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from trainers.backends.interface import Device
from trainers.checkpoint.state import Attachments
from trainers.checkpoint.store import Written
from trainers.runs.run import Run
from trainers.runs.tally import Metrics


class Algorithm(Protocol):
    @property
    def devices(self) -> Sequence[Device]: ...

    @property
    def attachments(self) -> Attachments:
        """What each checkpoint holds besides the arrays."""

    def step(self, step: int) -> Metrics:
        """Take the step that follows `step` finished ones. Its metrics are averaged until the next row.

        Raises:
            SkippedUpdate: The step counts, but changed nothing.
            NoBatchError: The step has not begun, so the state can still be saved.
            StepAbandoned: The same, because `signals.stopping` is set.
        """

    def inspect(self, step: int) -> Metrics:
        """The metrics that are taken only for a row, after `step` steps."""

    def evaluate(self) -> Metrics:
        """May raise `StepAbandoned` too."""

    def take_samples(self) -> list[dict[str, Any]]:
        """What the model has produced lately, for people to read."""

    def save(self, folder: Path) -> Future[list[Written]]:
        """Copy the state out of the next step's way, and go on writing its arrays into `folder`."""

    def finish(self, run: Run) -> None:
        """Report on the finished run."""

    def close(self) -> None: ...
