"""The command `trainbook runs`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from trainers.cli.output import metric_text, print_json, print_table, value_text
from trainers.cli.parameters import Format

_RESULTS = ("loss", "val_loss", "success_rate", "reward", "val_reward")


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

    runs = comparison.find_runs(patterns, checkpoint_base_dir.expanduser())
    rows = comparison.compare(runs)
    logged = {name for row in rows for name in row["metrics"]}
    metrics = list(metric) or [name for name in _RESULTS if name in logged] or ["loss"]
    if plot:
        from trainers.runs.plots import plot_curves

        plot_curves(
            {label: runs[label] for label, row in zip(runs, rows, strict=True) if row["metrics"]}, metrics, plot
        )

    if format == "json":
        print_json(rows)
    elif not rows:
        print(f"There are no runs in {checkpoint_base_dir}.")
    else:
        # Without a choice of runs, nearly every field would differ.
        paths = list(dict.fromkeys(path for row in rows for path in row["differences"])) if patterns else []
        print_table(["run", "state", "step", *metrics, *paths], [_cells(row, metrics, paths) for row in rows])


def _cells(row: dict[str, Any], metrics: Sequence[str], paths: Sequence[str]) -> list[str]:
    return [
        row["name"],
        row["state"],
        f"{metric_text(row['step'])}/{metric_text(row['num_train_steps'])}",
        *(metric_text(row["metrics"].get(name)) for name in metrics),
        *(value_text(row["differences"][path]) if path in row["differences"] else "-" for path in paths),
    ]
