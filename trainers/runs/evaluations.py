"""The results of `trainbook eval`, which are kept in the folder of the run whose checkpoint was evaluated."""

import datetime
import itertools
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from robots.files import write_json
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.names import json_object
from trainers.runs.run import EVALUATIONS, Run

log = logging.getLogger(__name__)

_RESULTS = "results.json"


def store(checkpoint: Checkpoint, kind: str, record: Mapping[str, Any], files: Mapping[str, Path]) -> Path | None:
    """Keep a record in a new folder of the checkpoint's run, and return that. None if there is no run to write to.

    Args:
        record: The `metric`'s name and its `value`, the `conditions` that decide it, and the whole `report`.
        files: Plots and videos to keep with it, by name.
    """
    if not (checkpoint.manifest and (run := Run(checkpoint.folder.parent)).exists):
        return None
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    try:
        (run.path / EVALUATIONS).mkdir(exist_ok=True)
        folder = next(own for own in numbered(run.path / EVALUATIONS / f"{checkpoint.step}-{kind}") if _claim(own))
        for name, file in files.items():
            shutil.copyfile(file, folder / name)
        write_json(folder / _RESULTS, {"step": checkpoint.step, "time": now, **record})
    except OSError as error:
        log.warning("The result cannot be kept with the run: %s.", error)
        return None
    return folder


def of(run: Run) -> list[dict[str, Any]]:
    """The run's evaluations without their reports, by step and then by time."""
    folder = run.path / EVALUATIONS
    records = [json_object(own / _RESULTS) for own in (folder.iterdir() if folder.is_dir() else ())]
    brief = [{key: value for key, value in own.items() if key != "report"} for own in records if "metric" in own]
    return sorted(brief, key=lambda record: (record["step"], record["time"]))


def numbered(path: Path) -> Iterator[Path]:
    """The path, and then the same with -2, -3 and so on."""
    return itertools.chain([path], (path.with_name(f"{path.name}-{number}") for number in itertools.count(2)))


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
