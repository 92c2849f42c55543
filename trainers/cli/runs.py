from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainers.cli.arguments import Parser
from trainers.cli.output import metric_text, print_json, print_table, value_text

_RESULTS = ("loss", "val_loss", "success_rate", "reward", "val_reward")


def parser() -> Parser:
    parser = Parser("runs", formats=["json"])
    parser.add_argument(
        "runs",
        nargs="*",
        metavar="RUN",
        help="folders of or above runs; or CONFIG, EXP_NAME or CONFIG/EXP_NAME, with * and ?",
    )
    parser.add_argument("--checkpoint-base-dir", "--checkpoint_base_dir", type=Path, default=Path("checkpoints"))
    parser.add_argument("--metric", action="append", help="show and plot this one; may be repeated")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the runs' curves into a .png, .svg or .pdf file"
    )
    return parser


def main(args: Sequence[str]) -> None:
    options = parser().parse_intermixed_args(args)
    from trainers.studies import comparison

    runs = comparison.find_runs(options.runs, options.checkpoint_base_dir.expanduser())
    rows = comparison.compare(runs)
    logged = {name for row in rows for name in row["metrics"]}
    metrics = options.metric or [name for name in _RESULTS if name in logged] or ["loss"]
    if options.plot:
        from trainers.runs.plots import plot_curves

        plot_curves(
            {label: runs[label] for label, row in zip(runs, rows, strict=True) if row["metrics"]}, metrics, options.plot
        )

    if options.format == "json":
        print_json(rows)
    elif not rows:
        print(f"There are no runs in {options.checkpoint_base_dir}.")
    else:
        # Without a choice of runs, nearly every field would differ.
        paths = list(dict.fromkeys(path for row in rows for path in row["differences"])) if options.runs else []
        print_table(["run", "state", "step", *metrics, *paths], [_cells(row, metrics, paths) for row in rows])


def _cells(row: dict[str, Any], metrics: Sequence[str], paths: Sequence[str]) -> list[str]:
    return [
        row["name"],
        row["state"],
        f"{metric_text(row['step'])}/{metric_text(row['num_train_steps'])}",
        *(metric_text(row["metrics"].get(name)) for name in metrics),
        *(value_text(row["differences"][path]) if path in row["differences"] else "-" for path in paths),
    ]
