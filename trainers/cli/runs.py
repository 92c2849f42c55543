"""The command `trainbook runs`."""

import fnmatch
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from registry import comparable
from registry.flat import affects_results
from robots.errors import Findings, UserError, did_you_mean, printable
from trainers.cli.output import metric_text, print_json, print_table, size_text, value_text
from trainers.cli.parameters import Format

if TYPE_CHECKING:
    from trainers.studies.listing import Runs, Summary

State = Literal["waiting", "running", "finished", "pruned", "stopped", "failed", "killed", "unstarted", "unreadable"]
Repeated = Annotated[tuple[str, ...], tyro.conf.UseAppendAction]

_WIDTH = 160  # where the output is no terminal
_IN_A_LEGEND = 3


def main(
    patterns: tuple[str, ...] = (),
    /,
    *,
    checkpoint_base_dir: Path = Path("checkpoints"),
    state: Annotated[tuple[State, ...], tyro.conf.UseAppendAction] = (),
    tag: Repeated = (),
    where: Repeated = (),
    sort: str | None = None,
    metric: Repeated = (),
    disk: bool = False,
    plot: Path | None = None,
    format: Format = "text",
) -> None:
    """List runs, or show how the given ones differ.

    Args:
        patterns: Folders of or above runs; or CONFIG, EXP_NAME or CONFIG/EXP_NAME with * and ?; or a sweep's name.
        checkpoint_base_dir: The folder in which runs are looked for.
        state: Keep the runs in this state, or in any of several.
        tag: Keep the runs that have this tag.
        where: Keep the runs whose config has FIELD=VALUE.
        sort: Put the best by this metric first.
        metric: Show and plot this metric.
        disk: Show the disk use also where patterns are given.
        plot: Draw the runs' curves into this .png, .svg or .pdf file.
    """
    from trainers.studies import listing

    found = listing.runs(*patterns, checkpoint_base_dir=checkpoint_base_dir, metrics=[*metric, *filter(None, [sort])])
    kept = [own for own in found.summaries if (not state or own.state in state) and (not tag or {*tag} <= {*own.tags})]
    for condition in where:
        kept = _where(condition, kept, found.summaries)
    if sort:
        sign = -1 if comparable.more_is_better(sort) else 1
        if kept and all(own.result(sort) is None for own in kept):
            raise UserError(f"No run has {sort}.{did_you_mean(sort, {name for own in kept for name in own.metrics})}")
        kept.sort(key=lambda own: math.inf if (value := own.result(sort)) is None else sign * value)
    runs = listing.Runs(kept)
    metrics = list(dict.fromkeys([*filter(None, [sort]), *(metric or runs.usual_metrics or ["loss"])]))
    if plot:
        from trainers.runs.plots import plot_curves

        curves = listing.Runs([own for own in kept if own.metrics])
        plot_curves(dict(zip(_legend(curves), curves, strict=True)), metrics, plot)

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else _WIDTH
    notes = [f"Warning: {text}" for text in runs.warnings(metrics)]
    if format == "json":
        paths = runs.differing_paths
        print_json(
            [
                own.as_json() | {"differences": {path: own.values[path] for path in paths if path in own.values}}
                for own in kept
            ]
        )
    elif not kept:
        print("No run passes these filters." if found else f"There are no runs in {checkpoint_base_dir}.")
    else:  # without a choice of runs, nearly every field would differ
        notes[:0] = _print(runs, metrics, runs.differing_paths if patterns else [], disk or not patterns, width)
    for text in notes:
        clauses = printable(text).replace(": ", ":\n", 2).replace("Warning:\n", "Warning: ").replace("; ", ";\n")
        lines = [textwrap.fill(own, width - 2, break_on_hyphens=False) for own in clauses.splitlines()]
        print(*lines, sep="\n  ", file=sys.stderr if format == "json" else None)


def _where(condition: str, runs: Sequence["Summary"], every: Sequence["Summary"]) -> list["Summary"]:
    from registry import overrides

    field, equals, text = condition.partition("=")
    path, known = field.replace("-", "_"), {path for own in every for path in own.values}
    if not equals or (every and path not in known):
        raise UserError(
            f"--where needs FIELD=VALUE with a field of the config, not {condition!r}.{did_you_mean(path, known)}"
        )
    wanted = overrides.read_values({path: text}, Findings()).get(path, text)

    def matches(value: Any) -> bool:
        as_typed = list(wanted) if isinstance(wanted, tuple) else wanted
        return value == as_typed or fnmatch.fnmatchcase(value_text(value).strip('"'), text)

    return [own for own in runs if path in own.values and matches(own.values[path])]


def _print(runs: "Runs", metrics: Sequence[str], paths: Sequence[str], disk: bool, width: int) -> list[str]:
    """Print as many columns as fit the width, and return a note that names the others."""
    rows = runs.summaries
    optional = {
        "best": [metric_text(own.best_step) for own in rows],
        "disk": [size_text(own.disk_bytes) if disk else "-" for own in rows],
        "tags": [", ".join(own.tags) or "-" for own in rows],
    }
    wanted = {
        "run": [own.name for own in rows],
        "state": [own.state for own in rows],
        "step": [f"{metric_text(own.step)}/{metric_text(own.values.get('num_train_steps'))}" for own in rows],
        **{name: [_result(own, name) for own in rows] for name in metrics},
        **{name: cells for name, cells in optional.items() if set(cells) != {"-"}},
        **{
            path: [value_text(own.values[path]) if path in own.values else "-" for own in rows]
            for path in sorted(paths, key=lambda path: any(own.values and path not in own.values for own in rows))
        },
    }
    columns, used = {}, -2
    for name, cells in wanted.items():
        if (needed := 2 + max(map(len, (name, *cells)))) + used <= width or name in ("run", "state"):
            columns[name], used = cells, used + needed
    if (excess := used - width) > 0 and sys.stdout.isatty():
        room = max(12, max(map(len, columns["run"])) - excess)
        columns["run"] = [name if len(name) <= room else f"...{name[3 - room :]}" for name in columns["run"]]
    print_table(list(columns), zip(*columns.values(), strict=True))
    left_out = ", ".join(name for name in wanted if name not in columns)
    return [f"No room for {left_out}. --format json has all."] * bool(left_out)


def _result(own: "Summary", metric: str) -> str:
    stored = metric.startswith("eval_") and own.evaluation(metric)
    return f"{metric_text(stored['value'])}@{stored['step']}" if stored else metric_text(own.metrics.get(metric))


def _legend(runs: "Runs") -> list[str]:
    """Each run's label: the few values that tell it from the others, or else its name."""
    paths = [*filter(affects_results, runs.differing_paths)] or runs.differing_paths
    labels = [", ".join(f"{path}={value_text(own.values.get(path))}" for path in paths) for own in runs.summaries]
    is_telling = 0 < len(paths) <= _IN_A_LEGEND and len(set(labels)) == len(runs)
    return labels if is_telling else [own.name for own in runs.summaries]
