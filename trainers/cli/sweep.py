import contextlib
import logging
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainers.cli.arguments import Parser, positive, read_request
from trainers.cli.output import metric_text, print_json, print_table, value_text

if TYPE_CHECKING:
    from registry.sweep_file import Sweep
    from trainers.studies.sweep import Trial

log = logging.getLogger(__name__)


def parser() -> Parser:
    parser = Parser("sweep", formats=["json"], epilog="Any override of `train` may follow. Swept values win over it.")
    parser.add_argument("file", type=Path, metavar="FILE", help="a wandb sweep file whose command is `train NAME`")
    parser.add_argument("--count", type=positive, help="at most so many trials (default: the file's run_cap)")
    parser.add_argument("--search-seed", type=int, default=0, help="decides the draws of a random search")
    parser.add_argument("--dry-run", action="store_true", help="check and list the trials, and run none")
    return parser


def main(args: Sequence[str]) -> int:
    options, rest = parser().parse_known_args(args)
    from registry.sweep_file import read_sweep

    sweep = read_sweep(options.file)
    drawn = sweep.trials(options.count, options.search_seed)
    request = read_request([*sweep.arguments, *rest], "sweep", complete=False)
    from trainers.studies.sweep import plan, run_trials
    from trainers.system import console

    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        trials = plan(sweep.name, drawn, request.config)
        for key in sweep.ignored:
            log.warning("%s is for wandb's server, and is ignored here.", key)
        stopped_by = None if options.dry_run else run_trials(trials)
        if stopped_by:
            log.info("Stopped by %s. Run the same command to continue.", stopped_by.name)
        metric, rows = _ranking(sweep, trials)

    if options.format == "json":
        print_json({"metric": metric, "goal": "maximize" if sweep.maximize else "minimize", "trials": rows})
    else:
        paths = list(dict.fromkeys(path for row in rows for path in row["values"]))
        print_table(
            ["rank", metric, *paths, "state", "run"],
            [
                [
                    *map(metric_text, (row["rank"], row["result"])),
                    *(value_text(row["values"].get(path)) for path in paths),
                    row["state"],
                    Path(row["path"]).name,
                ]
                for row in rows
            ],
        )
    return (
        128 + stopped_by
        if stopped_by
        else int(not options.dry_run and any(trial.state != "finished" for trial in trials))
    )


def _ranking(sweep: "Sweep", trials: Sequence["Trial"]) -> tuple[str, list[dict[str, Any]]]:
    """Finished trials by their metric's last value, as wandb ranks them, and then the others."""
    latest = [trial.run.latest if trial.state == "finished" else {} for trial in trials]
    logged = {name for metrics in latest for name in metrics}
    metric = sweep.metric or ("val_loss" if "val_loss" in logged else "loss")
    if logged and metric not in logged:
        log.warning("No trial logged %s, so none is ranked. They have: %s.", metric, ", ".join(sorted(logged)))
    rows: list[dict[str, Any]] = [
        {
            "rank": None,
            "result": metrics.get(metric),
            "values": trial.values,
            "state": trial.state,
            "path": str(trial.run.path),
        }
        for trial, metrics in zip(trials, latest, strict=True)
    ]
    sign = -1 if sweep.maximize else 1
    rows.sort(key=lambda row: math.inf if row["result"] is None or math.isnan(row["result"]) else sign * row["result"])
    return metric, [row | {"rank": rank} if row["result"] is not None else row for rank, row in enumerate(rows, 1)]
