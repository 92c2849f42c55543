"""Tells whether a run has a job that waits or runs apart from the process that submitted it."""

import contextlib

from robots.errors import UserError
from trainers.checkpoint.names import json_object
from trainers.runs.run import Run

FOLDER = "job"
RECORD = "job.json"
REQUESTED = "requested.json"


class Queue:
    """Asks Slurm once for many runs, and only if one of them was submitted to it."""

    def __init__(self) -> None:
        self._slurm: object = None

    def job_of(self, run: Run) -> str | None:
        """The id of the run's job, if that has not ended."""
        return self._find(run)[0]

    def state_of(self, run: Run) -> str | None:
        """Whether the run's job is "waiting" or "running". None if it has none, or if Slurm cannot be asked here."""
        return self._find(run)[1]

    def _find(self, run: Run) -> tuple[str | None, str | None]:
        if (record := json_object(run.path / FOLDER / RECORD)).get("launcher") == "slurm":
            from trainers.studies.launchers import Resources
            from trainers.studies.launchers.slurm import Slurm

            self._slurm = slurm = self._slurm if isinstance(self._slurm, Slurm) else Slurm(Resources())
            with contextlib.suppress(UserError):
                if (state := slurm.state(record["id"])) != "ended":
                    return record["id"], state
        return None, None
