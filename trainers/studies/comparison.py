"""Finding runs, and setting them side by side."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from registry import comparable, places
from registry.flat import Flat, affects_results, flat_fingerprint
from registry.sources import recorded_code
from robots.errors import Findings, UserError, did_you_mean
from trainers.runs import evaluations
from trainers.runs.run import STATUS, Run

# They say nothing about a result, or are no values that a user has set.
_LABELS = ("name", "exp_name", "description", "sweep", "weight_loader.pinned", comparable.HELD_OUT)


def find_runs(wanted: Sequence[str], base: str) -> dict[str, Run]:
    """Find runs, or all under `base` if none is named.

    They are keyed by `<config>/<exp_name>`, or by path where that is not unique.
    """
    known, findings = [path for folder in places.candidates(base) for path in _runs_in(folder)], Findings()
    found = [] if wanted else known
    for text in wanted:
        matches = _runs_in(Path(places.located(text)).expanduser()) or [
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


def recorded_values(run: Run) -> Flat:
    """A run's flat config, with the digests of its code and of the data that it has held out."""
    held_out = run.launches[-1].get("data", {}).get("held_out") if run.launches else None
    return run.values | recorded_code(run.path) | ({comparable.HELD_OUT: held_out} if held_out else {})


def warnings(runs: Mapping[str, Run], rows: Sequence[Mapping[str, Any]], metrics: Sequence[str]) -> Iterator[str]:
    """A sentence for each of `metrics` that cannot be compared between the runs that have it."""
    flats = {row["name"]: recorded_values(runs[row["name"]]) for row in rows if row["metrics"]}
    for metric in metrics:
        if text := comparable.warning(metric, [flats[row["name"]] for row in rows if metric in row["metrics"]]):
            yield text
        conditions = [own["conditions"] for row in rows if (own := evaluation(row, metric))]
        if names := comparable.differing(conditions, list(conditions[0]) if conditions else ()):
            yield f"{metric} is not comparable between these runs: their evaluations differ in {', '.join(names)}."


def evaluation(row: Mapping[str, Any], metric: str) -> dict[str, Any] | None:
    """The newest evaluation of a run's latest evaluated step that has `metric`."""
    return next((own for own in reversed(row["evaluations"]) if own["metric"] == metric), None)


def _describe(label: str, run: Run) -> tuple[dict[str, Any], Flat]:
    """A run's row and its flat config. A damaged run gets a row with its error, so that it does not hide the others."""
    row: dict[str, Any] = {"name": label, "path": str(run.path)}
    try:
        flat, metrics, best = recorded_values(run), run.latest, run.best_checkpoint
        step = max(metrics.pop("step", 0), run.status["step"])
        row |= {"state": run.state, "step": step, "num_train_steps": flat["num_train_steps"]}
        row |= {"best_step": best and int(best.name), "evaluations": evaluations.of(run)}
        return row | {"fingerprint": flat_fingerprint(run.values), "metrics": metrics}, flat
    except (UserError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        return row | {
            "state": "unreadable",
            "error": str(error),
            "step": None,
            "num_train_steps": None,
            "best_step": None,
            "evaluations": [],
            "metrics": {},
        }, {}


def _runs_in(folder: Path) -> list[Path]:
    for pattern in (STATUS, f"*/{STATUS}", f"*/*/{STATUS}"):
        if files := sorted(folder.glob(pattern)):
            return [file.parent.resolve() for file in files]
    return []


def _names(path: Path) -> tuple[str, str, str]:
    return f"{path.parent.name}/{path.name}", path.parent.name, path.name
