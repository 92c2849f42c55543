"""The command `trainbook sweep`."""

import contextlib
import logging
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from registry.command_line import read_request
from robots.errors import printable
from trainers.cli.output import metric_text, print_json, print_table, value_text
from trainers.cli.parameters import Format, Limit, Words

if TYPE_CHECKING:
    from registry.sweep_file import Sweep
    from trainers.studies.sweep import Trial

log = logging.getLogger(__name__)


def main(
    file: Path,
    /,
    *,
    count: Limit = None,
    search_seed: int = 0,
    dry_run: bool = False,
    format: Format = "text",
    overrides: Words,
) -> int:
    """Run the grid or random search of a wandb sweep file on this machine.

    Any override of `train` may follow. Swept values win over it.

    Args:
        file: A wandb sweep file whose command is `train NAME`.
        count: Run at most this many trials. Without it, the file's run_cap holds.
        search_seed: Decides the draws of a random search.
        dry_run: Check and list the trials, and run none.
    """
    from registry.sweep_file import read_sweep

    sweep = read_sweep(file)
    drawn = sweep.trials(count, search_seed)
    request = read_request([*sweep.arguments, *overrides], "trainbook sweep", complete=False)
    from trainers.studies.sweep import doubts, plan, run_trials
    from trainers.system import console

    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        trials = plan(sweep.name, drawn, request.config_to_train, request.base)
        for key in sweep.ignored:
            log.warning("%s is for wandb's server, and is ignored here.", key)
        for path, parameter in sweep.parameters.items():
            if parameter.doubt:
                log.warning("%s: %s", path, parameter.doubt)
        for doubt in (early := list(doubts(sweep.metric, trials)) if sweep.metric else []):
            log.warning("%s", doubt)
        stopped_by = None if dry_run else run_trials(trials)
        if stopped_by:
            log.info("Stopped by %s. Run the same command to continue.", stopped_by.name)
        metric, rows = _ranking(sweep, trials)
        warnings = early if dry_run and sweep.metric else list(doubts(metric, trials))

    if format == "json":
        goal = "maximize" if sweep.maximize else "minimize"
        print_json({"metric": metric, "goal": goal, "trials": rows} | ({"warnings": warnings} if warnings else {}))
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
        for text in () if dry_run and sweep.metric else warnings:
            print(printable(f"Warning: {text}"))
    if stopped_by:
        return 128 + stopped_by
    return int(not dry_run and any(trial.state != "finished" for trial in trials))


def _ranking(sweep: "Sweep", trials: Sequence["Trial"]) -> tuple[str, list[dict[str, Any]]]:
    """Return the metric's name and a row for each trial. Finished trials come first, ranked by its last value."""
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
