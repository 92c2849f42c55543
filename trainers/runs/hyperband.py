"""Ends a sweep's trial early if it is behind the others, by wandb's `early_terminate: hyperband`.

Each trial decides for itself at a band, from the values that the others have left in a shared folder. So it stops at
that very step, under any launcher. Optuna's pruners would need a database that all trials can lock.
"""

import json
import os
from pathlib import Path
from typing import Self

import attrs

from robots.files import read_json, write_bytes, write_json
from trainers.runs.run import Run

VARIABLE = "TRAINBOOK_HYPERBAND"


@attrs.frozen(kw_only=True)
class Hyperband:
    """The rule of one sweep.

    Attributes:
        bands: A trial is judged when it has logged `metric` so many times, not counting the untrained model's.
        eta: One in so many trials passes a band.
    """

    folder: str
    metric: str
    maximize: bool
    bands: list[int]
    eta: float

    @classmethod
    def of_this_process(cls) -> Self | None:
        return cls(**json.loads(text)) if (text := os.environ.get(VARIABLE)) else None

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(attrs.asdict(self))}

    def ends(self, run: Run, step: int) -> bool:
        """Whether the run should end at `step`, for which it has just logged the metric."""
        values = [row[self.metric] for row in run.metrics if self.metric in row and 0 < row["step"] <= step]
        return len(values) in self.bands and self.is_behind(run.path.name, len(values), values[-1])

    def is_behind(self, trial: str, band: int, value: float) -> bool:
        """Leave a trial's value at a band, and say whether it is outside the best share of those so far.

        A pass stands. Otherwise a trial that resumes from an earlier step would be judged again, among more rivals.
        """
        folder, sign = Path(self.folder) / str(band), -1 if self.maximize else 1
        write_json(folder / f"{trial}.json", value)
        ranked = sorted(sign * read_json(file) for file in folder.glob("[!.]*.json"))
        passed = folder / f"{trial}.passed"
        if sign * value <= ranked[max(0, int(len(ranked) / self.eta) - 1)]:
            write_bytes(passed, b"")
        return not passed.exists()
