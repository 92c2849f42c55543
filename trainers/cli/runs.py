"""The command `trainbook runs`."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from registry import places
from registry.flat import affects_results
from robots.errors import printable
from trainers.cli.output import metric_text, print_json, print_table, value_text
from trainers.cli.parameters import Format

_RESULTS = ("loss", "val_loss", "val_action_error", "success_rate", "reward", "val_reward")
_WIDTH = 160  # up to which the table is given columns of differences
_IN_A_LEGEND = 3

Row = dict[str, Any]


def main(
    patterns: tuple[str, ...] = (),
    /,
    *,
    checkpoint_base_dir: Path = Path("checkpoints"),
    metric: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    plot: Path | None = None,
    format: Format = "text",
) -> None:
    """List runs, or compare the given ones.

    Args:
        patterns: Folders of or above runs, or else CONFIG, EXP_NAME or CONFIG/EXP_NAME, with * and ?.
        checkpoint_base_dir: The folder in which runs are looked for.
        metric: Show and plot this metric.
        plot: Draw the runs' curves into this .png, .svg or .pdf file.
    """
    from trainers.studies import comparison

    base = places.CHECKPOINTS if checkpoint_base_dir == Path(places.CHECKPOINTS) else str(checkpoint_base_dir)
    runs = comparison.find_runs(patterns, base)
    rows = comparison.compare(runs)
    logged = {name for row in rows for name in row["metrics"]}
    metrics = list(metric) or [name for name in _RESULTS if name in logged] or ["loss"]
    if plot:
        from trainers.runs.plots import plot_curves

        curves = [row for row in rows if row["metrics"]]
        plot_curves(
            {label: runs[row["name"]] for label, row in zip(_legend(curves), curves, strict=True)}, metrics, plot
        )
    if not metric:
        metrics += sorted({own["metric"] for row in rows for own in row["evaluations"]})

    if format == "json":
        print_json(rows)
    elif not rows:
        print(f"There are no runs in {checkpoint_base_dir}.")
    else:
        _print(rows, metrics, with_differences=bool(patterns))  # without a choice of runs, nearly every field differs
    for text in comparison.warnings(runs, rows, metrics):
        print(
            textwrap.fill(printable(f"Warning: {text}"), _WIDTH, break_long_words=False, break_on_hyphens=False),
            file=sys.stderr if format == "json" else None,
        )


def _print(rows: Sequence[Row], metrics: Sequence[str], *, with_differences: bool) -> None:
    """Print the table. Differences that would make it too wide are only named, below it."""
    columns = {
        "run": [row["name"] for row in rows],
        "state": [row["state"] for row in rows],
        "step": [f"{metric_text(row['step'])}/{metric_text(row['num_train_steps'])}" for row in rows],
        **({"best": [metric_text(row["best_step"]) for row in rows]} if any(row["best_step"] for row in rows) else {}),
        **{name: [_result(row, name) for row in rows] for name in metrics},
    }
    paths = list(dict.fromkeys(path for row in rows for path in row["differences"])) if with_differences else []
    paths.sort(key=lambda path: not all(path in row["differences"] for row in rows if row["step"] is not None))
    for number, path in enumerate(paths):
        wider = columns | {
            path: [value_text(own[path]) if path in (own := row["differences"]) else "-" for row in rows]
        }
        if number < 2 or sum(2 + max(map(len, (name, *cells))) for name, cells in wider.items()) <= _WIDTH:
            columns = wider
    print_table(list(columns), zip(*columns.values(), strict=True))
    if left_out := [path for path in paths if path not in columns]:
        text = f"They also differ in {', '.join(left_out)}. `trainbook diff` and --format json give the values."
        print(textwrap.fill(printable(text), _WIDTH, break_long_words=False))


def _result(row: Row, metric: str) -> str:
    from trainers.studies.comparison import evaluation

    stored = evaluation(row, metric)
    return f"{metric_text(stored['value'])}@{stored['step']}" if stored else metric_text(row["metrics"].get(metric))


def _legend(rows: Sequence[Row]) -> list[str]:
    """Each run's label: the few values that tell it from the others, or else its name."""
    differences = [row["differences"] for row in rows]
    paths = [path for path in dict.fromkeys(key for own in differences for key in own) if affects_results(path)]
    paths = paths or list(dict.fromkeys(key for own in differences for key in own))
    labels = [", ".join(f"{path}={value_text(own.get(path))}" for path in paths) for own in differences]
    return labels if 0 < len(paths) <= _IN_A_LEGEND and len(set(labels)) == len(rows) else [row["name"] for row in rows]
