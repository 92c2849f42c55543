"""Finds runs, and describes each without reading all of its metrics."""

import fnmatch
import functools
import json
import math
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from registry import comparable, places, tables
from registry.flat import CODE, Flat, affects_results, flat_fingerprint, flatten_trusted
from robots.errors import Findings, UserError, did_you_mean
from robots.files import read_json
from trainers.checkpoint.names import MANIFEST, METRICS, best_step, json_object
from trainers.runs import evaluations, labels
from trainers.runs.glance import Glance
from trainers.runs.run import STATUS, Run
from trainers.studies.queue import FOLDER, RECORD, REQUESTED, Queue
from trainers.system import extras

RESULTS = ("loss", "val_loss", "val_action_error", "success_rate", "reward", "val_reward")
"""The metrics that tables show unless others are asked for."""

# They say nothing about a result, or are no values that a user has set.
LABELS = ("name", "exp_name", "description", "sweep", "tags", "notes", "weight_loader.pinned", comparable.HELD_OUT)

_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "int64": 8, "float64": 8, "bool": 1, "uint8": 1}


@attrs.frozen(kw_only=True, slots=False)
class Summary:
    """What a table shows of a run.

    Attributes:
        name: `CONFIG/EXP_NAME`, or the path where that is not unique.
        values: The flat config, with the digests of the run's code and held-out data. Empty if it is unreadable.
        state: That of the run, or "waiting" while its job is queued, or "unreadable".
        metrics: The last value of each metric.
    """

    run: Run
    name: str
    state: str
    values: Flat = attrs.field(factory=dict, repr=False)
    step: int | None = None
    metrics: dict[str, Any] = attrs.Factory(dict)
    error: str | None = None

    @functools.cached_property
    def evaluations(self) -> list[dict[str, Any]]:
        return evaluations.of(self.run)

    @functools.cached_property
    def labels(self) -> dict[str, Any]:
        return labels.of(self.run.path, self.values)

    @property
    def tags(self) -> list[str]:
        """The tags of the run and of its checkpoints."""
        return [*dict.fromkeys(tag for own in (self.labels["tags"], *self.labels["step_tags"].values()) for tag in own)]

    @functools.cached_property
    def best_step(self) -> int | None:
        if best_step([{"step": 1, **self.metrics}]) is None:
            return None
        with Glance.at(self.run.path / METRICS) as glance:
            return best_step([row for step in self.run.steps if (row := glance.row_of(step))])

    @functools.cached_property
    def disk_bytes(self) -> int:
        return disk_bytes(str(self.run.path))

    def evaluation(self, metric: str) -> dict[str, Any] | None:
        """The newest evaluation of the latest evaluated step that has `metric`."""
        return next((own for own in reversed(self.evaluations) if own["metric"] == metric), None)

    def result(self, metric: str) -> float | None:
        """The last value of a logged metric, or that of a stored evaluation."""
        if metric in self.metrics or not metric.startswith("eval_"):
            return self.metrics.get(metric)
        return (self.evaluation(metric) or {}).get("value")

    def as_json(self) -> dict[str, Any]:
        values = {path: value for path, value in self.values.items() if path != comparable.HELD_OUT}
        return {
            "name": self.name,
            "path": str(self.run.path),
            "state": self.state,
            "step": self.step,
            "num_train_steps": values.get("num_train_steps"),
            **({"fingerprint": flat_fingerprint(values)} if values else {"error": self.error}),
            "metrics": self.metrics,
            "best_step": self.best_step,
            "evaluations": self.evaluations,
            **self.labels,
            "disk_bytes": self.disk_bytes,
        }


class Runs(Sequence[Run]):
    """The runs that a pattern has found, as a sequence of `Run`.

    Attributes:
        summaries: The state, the values and the last metrics of each.
    """

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self.summaries = list(summaries)

    def __getitem__(self, index: Any) -> Any:
        return Runs(self.summaries[index]) if isinstance(index, slice) else self.summaries[index].run

    def __len__(self) -> int:
        return len(self.summaries)

    def __repr__(self) -> str:
        return f"Runs({[own.name for own in self.summaries]})"

    def _repr_html_(self) -> str:
        header, records = self._table()
        return tables.as_html(header, ([shown(own) if own is not None else "" for own in row] for row in records))

    @property
    def differing_paths(self) -> list[str]:
        """The fields in which the runs differ, those that affect results first."""
        flats = [own.values for own in self.summaries if own.values]
        paths = {path for flat in flats[1:] for path in _unequal(flat, flats[0])} - {*LABELS}
        return sorted(paths, key=lambda path: (not affects_results(path), path))

    @property
    def usual_metrics(self) -> list[str]:
        """Those of `RESULTS` that some run has logged, and those of the stored evaluations."""
        logged = {name for own in self.summaries for name in own.metrics}
        evaluated = {record["metric"] for own in self.summaries for record in own.evaluations}
        return [*(name for name in RESULTS if name in logged), *sorted(evaluated)]

    def warnings(self, metrics: Sequence[str]) -> Iterator[str]:
        """A sentence for each of `metrics` that cannot be compared between the runs that have it."""
        for metric in metrics:
            if text := comparable.warning(metric, [own.values for own in self.summaries if metric in own.metrics]):
                yield text
            stored = (own.evaluation(metric) for own in self.summaries if metric.startswith("eval_"))
            conditions = [record["conditions"] for record in stored if record]
            if names := comparable.differing(conditions, list(conditions[0]) if conditions else ()):
                yield f"{metric} is not comparable between these runs: their evaluations differ in {', '.join(names)}."

    def to_pandas(self, *, history: bool = False) -> Any:
        """A `DataFrame` with a row for each run: its state, its last metrics, and the values in which the runs differ.

        Args:
            history: Give a row for each logged step of each run instead.
        """
        pandas, paths = extras.load("pandas", "studies"), self.differing_paths
        if not history:
            header, records = self._table(every_metric=True)
            return pandas.DataFrame(records, columns=header)
        fixed = [{"run": own.name, **{path: own.values.get(path) for path in paths}} for own in self.summaries]
        return pandas.DataFrame([values | row for values, run in zip(fixed, self, strict=True) for row in run.metrics])

    def _table(self, *, every_metric: bool = False) -> tuple[list[str], list[list[Any]]]:
        logged = (name for own in self.summaries for name in own.metrics if every_metric)
        metrics, paths = [*dict.fromkeys((*self.usual_metrics, *logged))], self.differing_paths
        records = [
            [own.name, own.state, own.step, *map(own.result, metrics), *map(own.values.get, paths)]
            for own in self.summaries
        ]
        return ["run", "state", "step", *metrics, *paths], records


def runs(
    *patterns: str | os.PathLike[str],
    checkpoint_base_dir: str | os.PathLike[str] = "checkpoints",
    metrics: Collection[str] = (),
) -> Runs:
    """Find runs, or all under `checkpoint_base_dir` if no pattern is given.

    Args:
        patterns: Folders of or above runs; or CONFIG, EXP_NAME or CONFIG/EXP_NAME with * and ?; or a sweep's name.
        metrics: Metrics to look for although a run has logged them neither at its start nor at its end.
    """
    base = (
        places.CHECKPOINTS if Path(checkpoint_base_dir) == Path(places.CHECKPOINTS) else os.fspath(checkpoint_base_dir)
    )
    known, findings = [path for folder in places.candidates(base) for path in _runs_in(folder)], Findings()
    found = [] if patterns else known
    for text in (os.fspath(pattern) for pattern in patterns):
        tries = (text.rstrip("/"), f"{text}-{'[0-9a-f]' * 8}")
        matching = ([path for path in known if fnmatch.filter(_names(path), pattern)] for pattern in tries)
        if not (matches := _runs_in(Path(places.located(text)).expanduser()) or next(filter(None, matching), [])):
            hint = did_you_mean(text, {name for path in known for name in _names(path)})
            findings.add(f"No run is at {text}, or has that name in {checkpoint_base_dir}.{hint}")
        found += matches
    findings.raise_if_any()
    paths, queue = list(dict.fromkeys(found)), Queue()
    unique = len({_names(path)[0] for path in paths}) == len(paths)
    return Runs([_summary(_names(path)[0] if unique else str(path), Run(path), queue, metrics) for path in paths])


def recorded_values(run: Run) -> Flat:
    """A run's flat config, with the digests of its code and of the data that it has held out."""
    launch = (run.launches or [{}])[-1]
    digests = {path: found for path, found in launch.get("code", {}).items() if path.startswith(CODE)}
    held_out = launch.get("data", {}).get("held_out")
    values = flatten_trusted(read_json(run.path / "config.json"))
    return values | digests | ({comparable.HELD_OUT: held_out} if held_out else {})


def shown(value: Any) -> str:
    """A value as a table or a label shows it. A robot is its name, and a text has no quotes."""
    if isinstance(value, dict) and {"name", "state", "actions", "cameras"} <= value.keys():
        value = value["name"]
    return value if isinstance(value, str) else f"{value:.6g}" if type(value) is float else json.dumps(value)


def disk_bytes(folder: str) -> int:
    """The size of a folder's files. That of a checkpoint's many arrays is worked out from its manifest."""
    entries = list(os.scandir(folder))
    arrays = (
        json_object(Path(folder, MANIFEST)).get("arrays", {}) if any(own.name == MANIFEST for own in entries) else {}
    )
    total = 0
    for entry in entries:
        if entry.name in arrays:
            own = arrays[entry.name].values()
            total += sum(math.prod(array["shape"]) * _ITEM_BYTES.get(array["dtype"], 4) for array in own)
        else:
            total += (
                disk_bytes(entry.path)
                if entry.is_dir(follow_symlinks=False)
                else entry.stat(follow_symlinks=False).st_size
            )
    return total


def _summary(name: str, run: Run, queue: Queue, also: Collection[str]) -> Summary:
    """A damaged run gets a summary with its error, so that it does not hide the others."""
    try:
        if not (run.path / STATUS).exists():  # its job has yet to start it, or was cancelled or refused
            values = flatten_trusted(read_json(run.path / FOLDER / REQUESTED))
            return Summary(run=run, name=name, state=queue.state_of(run) or "unstarted", values=values, step=0)
        with Glance.at(run.path / METRICS) as glance:
            metrics = glance.latest(also)
        status = run.status
        state = run.state if status["state"] == "running" else status["state"]
        state = state if state in ("finished", "running") else queue.state_of(run) or state
        step = max(metrics.pop("step", 0), status["step"])
        return Summary(run=run, name=name, state=state, values=recorded_values(run), step=step, metrics=metrics)
    except (UserError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        return Summary(run=run, name=name, state="unreadable", error=str(error))


def _unequal(one: Flat, other: Flat) -> list[str]:
    return [path for path in one.keys() | other.keys() if one.get(path) != other.get(path)]


def _runs_in(folder: Path) -> list[Path]:
    level = [str(folder.resolve())] if folder.is_dir() else []
    for _ in range(3):
        marks = (STATUS, f"{FOLDER}/{RECORD}")
        if found := [path for path in level if any(os.access(f"{path}/{mark}", os.F_OK) for mark in marks)]:
            return [*map(Path, sorted(found))]
        inner = (entry for path in level if os.access(path, os.R_OK) for entry in os.scandir(path))
        level = [entry.path for entry in inner if entry.is_dir() and not entry.name.startswith(".")]
    return []


def _names(path: Path) -> tuple[str, str, str]:
    return f"{path.parent.name}/{path.name}", path.parent.name, path.name
