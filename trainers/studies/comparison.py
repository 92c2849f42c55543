"""Finding runs, and setting them side by side."""

import fnmatch
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from registry.flat import Flat, affects_results, flat_fingerprint
from robots.errors import Findings, UserError, did_you_mean
from trainers.runs.run import STATUS, Run

_LABELS = ("name", "exp_name", "description")  # they always differ, and say nothing about a result


def find_runs(wanted: Sequence[str], base: Path) -> dict[str, Run]:
    """Find runs, or all under `base` if none is named.

    They are keyed by `<config>/<exp_name>`, or by path where that is not unique.
    """
    known, findings = _runs_in(base), Findings()
    found = [] if wanted else known
    for text in wanted:
        matches = _runs_in(Path(text).expanduser()) or [
            path for path in known if any(fnmatch.fnmatchcase(name, text.rstrip("/")) for name in _names(path))
        ]
        if not matches:
            hint = did_you_mean(text, {name for path in known for name in _names(path)})
            findings.add(f"No run is at {text}, or has that name in {base}.{hint}")
        found += matches
    findings.raise_if_any()
    paths = list(dict.fromkeys(found))
    unique = len({_names(path)[0] for path in paths}) == len(paths)
    return {_names(path)[0] if unique else str(path): Run(path) for path in paths}


def compare(runs: Mapping[str, Run]) -> list[dict[str, Any]]:
    """A row for each run, with its values of the fields in which the runs differ, those that affect results first."""
    described = [_describe(label, run) for label, run in runs.items()]
    flats = [flat for _, flat in described if flat]
    paths = {path for flat in flats for path in flat if path not in _LABELS}
    differing = [path for path in paths if any(flat.get(path) != flats[0].get(path) for flat in flats)]
    differing.sort(key=lambda path: (not affects_results(path), path))
    return [row | {"differences": {path: flat[path] for path in differing if path in flat}} for row, flat in described]


def _describe(label: str, run: Run) -> tuple[dict[str, Any], Flat]:
    """A run's row and its flat config. A damaged run gets a row with its error, so that it does not hide the others."""
    row: dict[str, Any] = {"name": label, "path": str(run.path)}
    try:
        flat, metrics = run.values, run.latest
        step = max(metrics.pop("step", 0), run.status["step"])
        row |= {"state": run.state, "step": step, "num_train_steps": flat["num_train_steps"]}
        return row | {"fingerprint": flat_fingerprint(flat), "metrics": metrics}, flat
    except (UserError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        return row | {
            "state": "unreadable",
            "error": str(error),
            "step": None,
            "num_train_steps": None,
            "metrics": {},
        }, {}


def _runs_in(folder: Path) -> list[Path]:
    for pattern in (STATUS, f"*/{STATUS}", f"*/*/{STATUS}"):
        if files := sorted(folder.glob(pattern)):
            return [file.parent.resolve() for file in files]
    return []


def _names(path: Path) -> tuple[str, str, str]:
    return f"{path.parent.name}/{path.name}", path.parent.name, path.name
