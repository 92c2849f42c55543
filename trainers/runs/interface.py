"""The interface through which the loop drives any algorithm."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trainers.backends.interface import Device
from trainers.checkpoint.state import Attachments
from trainers.checkpoint.store import Written
from trainers.core.batch import Metrics
from trainers.runs.run import Run


class Saving(NamedTuple):
    """A save that has begun.

    Attributes:
        arrays: Gives the slices once all are on disk.
        progress: JSON values that the step number cannot tell, such as a position in the data. A resume gets them back.
    """

    arrays: Future[list[Written]]
    progress: Mapping[str, Any]


class Training(Protocol):
    """A run in progress, with its weights on the device. This is all that the loop sees of an algorithm."""

    @property
    def devices(self) -> Sequence[Device]:
        """The devices that the run trains on."""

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
        """The metrics that are measured only when a row is logged, such as `param_norm`, after `step` steps."""

    def evaluate(self) -> Metrics:
        """The validation metrics of the present weights. It may raise `StepAbandoned`, as a step may."""

    def take_samples(self) -> list[dict[str, Any]]:
        """Return what the model has produced since the last call, for `samples.jsonl`."""

    def save(self, folder: Path) -> Saving:
        """Copy the state so that training can go on, and write its arrays into `folder` in the background."""

    def finish(self, run: Run) -> None:
        """Report on the finished run."""

    def close(self) -> None:
        """Release the workers, simulators and other resources of the training."""
