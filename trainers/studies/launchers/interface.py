"""The interface that a launcher implements."""

import abc
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

import attrs

from trainers.studies.launchers.resources import Resources

JobState = Literal["waiting", "running", "ended"]

COMMAND = ("-P", "-m", "trainers.cli")
"""What follows Python's path to run `trainbook`."""


@attrs.frozen(kw_only=True)
class Job:
    """One command of trainbook's.

    Attributes:
        words: What follows `trainbook`.
        folder: Where the job keeps its files. It lies in the folder of its run.
        devices: The devices that its config needs.
    """

    name: str
    words: tuple[str, ...]
    folder: Path
    environment: Mapping[str, str]
    devices: int = 1
    directory: Path = attrs.Factory(Path.cwd)

    @property
    def log(self) -> Path:
        return self.folder / "output.log"


class Launcher(contextlib.ExitStack, abc.ABC):
    """Starts jobs, and tells how they are. Leaving its context releases what it holds.

    Args:
        parallel: The most jobs that will run at once.

    Attributes:
        detaches: Whether jobs outlive the process that has submitted them.
    """

    detaches: ClassVar[bool] = False
    poll_seconds: ClassVar[float] = 0.1

    def __init__(self, resources: Resources, parallel: int = 1) -> None:
        super().__init__()
        self.resources, self.parallel = resources, parallel

    def check(self, job: Job) -> None:
        """Raise a `UserError` if such a job could not run."""

    @abc.abstractmethod
    def submit(self, job: Job) -> str:
        """Start or queue the job, and return its id."""

    @abc.abstractmethod
    def state(self, job_id: str) -> JobState: ...

    @abc.abstractmethod
    def cancel(self, job_id: str, signal: int) -> None:
        """Ask a job to save and end. It is not started again."""
