"""The command `trainbook sweep`."""

import contextlib
import itertools
import logging
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import registry
from registry import comparable
from registry.command_line import read_request
from robots.errors import UserError, printable
from trainers.cli.output import metric_text, print_json, print_table, value_text
from trainers.cli.parameters import Count, Format, Limit, Words
from trainers.studies.launchers import Resources, named

if TYPE_CHECKING:
    from registry.sweep_file import Sweep
    from trainers.studies.trials import Trial

log = logging.getLogger(__name__)

_SLURM_JOBS = 100


def main(
    file: Path,
    /,
    *,
    seeds: tuple[Count, ...] = (),
    vary: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    parallel: Limit = None,
    count: Limit = None,
    search_seed: int = 0,
    dry_run: bool = False,
    resources: Resources,
    format: Format = "text",
    overrides: Words,
) -> int:
    """Train entries with several seeds and values, or run the search of a wandb sweep file.

    Any override of `train` may follow. Swept values win over it.

    Args:
        file: A wandb sweep file whose command is `train NAME`, or else the names of one or more entries.
        seeds: With entries, the seeds with which each is trained.
        vary: With entries, FIELD=A,B tries each value. It can be repeated, for every combination.
        parallel: Run so many trials at once. The default is 1 on this machine, and 100 on Slurm or a running Ray.
        count: Run at most this many trials. Without it, the file's run_cap holds.
        search_seed: Decides the draws of a random or Bayesian search.
        dry_run: Check and list the trials, and run none.
    """
    from registry.sweep_file import ablation, read_sweep

    more = list(itertools.takewhile(lambda word: word in registry.names(), overrides))
    is_file = file.suffix in (".yaml", ".yml") or not (seeds or vary or more or str(file) in registry.names())
    if is_file and (seeds or vary):
        raise UserError(f"--seeds and --vary go with entries. Put those values under parameters in {file}.")
    sweep = read_sweep(file) if is_file else ablation(seeds, vary)
    lines = (
        [[*sweep.arguments, *overrides]]
        if is_file
        else [[name, *overrides[len(more) :]] for name in (str(file), *more)]
    )
    requests = [read_request(line, "trainbook sweep", complete=False) for line in lines]
    if not (is_file or requests[0].values.get("exp_name")):
        raise UserError("The study needs a name. Pass --exp-name NAME.")
    from trainers.core import cluster
    from trainers.studies.sweep import Study, unfinished
    from trainers.studies.trials import doubts
    from trainers.system import console

    resources = resources.resolved("local")
    is_shared = resources.launcher == "slurm" or (resources.launcher == "ray" and cluster.address(requests[0].base))
    with (
        contextlib.redirect_stdout(sys.stderr),
        console.transcript(),
        named(str(resources.launcher))(
            resources, parallel or (_SLURM_JOBS if is_shared and sweep.method != "bayes" else 1)
        ) as launcher,
    ):
        study = Study(sweep, requests, launcher, count, search_seed)
        early = [f"{path}: {own.doubt}" for path, own in sweep.parameters.items() if own.doubt]
        for text in early + (list(doubts(sweep.metric, study.trials)) if sweep.metric else []):
            log.warning("%s", text)
        if stopped_by := None if dry_run else study.run():
            log.info("Stopped by %s. Run the same command to continue.", stopped_by.name)
        metric, rows = _ranking(sweep, study.trials)
        warnings = list(doubts(metric, study.trials))

    if format == "json":
        goal = "maximize" if _maximizes(sweep, metric) else "minimize"
        print_json({"metric": metric, "goal": goal, "trials": rows} | ({"warnings": warnings} if warnings else {}))
    else:
        _print(metric, rows, with_entry=len(requests) > 1)
        for text in () if dry_run else warnings:
            print(printable(f"Warning: {text}"))
        if seeds and not dry_run:
            print(
                printable(f"To compare the variants: trainbook compare {shlex.quote(requests[0].values['exp_name'])}")
            )
    return 128 + stopped_by if stopped_by else int(not dry_run and unfinished(study.trials))


def _print(metric: str, rows: Sequence[dict[str, Any]], *, with_entry: bool) -> None:
    paths = list(dict.fromkeys(path for row in rows for path in row["values"]))
    print_table(
        ["rank", metric, *paths, "state", "run"],
        [
            [
                *map(metric_text, (row["rank"], row["result"])),
                *(value_text(row["values"].get(path)) for path in paths),
                row["state"],
                "/".join(Path(row["path"]).parts[-1 - with_entry :]),
            ]
            for row in rows
        ],
    )


def _maximizes(sweep: "Sweep", metric: str) -> bool:
    return sweep.maximize if sweep.metric else comparable.more_is_better(metric)


def _ranking(sweep: "Sweep", trials: Sequence["Trial"]) -> tuple[str, list[dict[str, Any]]]:
    """Return the metric's name and a row for each trial. Finished trials come first, ranked by its last value."""
    latest = [trial.run.latest if trial.state == "finished" else {} for trial in trials]
    logged = {name for metrics in latest for name in metrics}
    usual = ("val_loss",) if sweep.arguments else comparable.BEST_FIRST
    metric = sweep.metric or next((name for name in usual if name in logged), "loss")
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
    sign = -1 if _maximizes(sweep, metric) else 1
    rows.sort(key=lambda row: math.inf if row["result"] is None or math.isnan(row["result"]) else sign * row["result"])
    return metric, [row | {"rank": rank} if row["result"] is not None else row for rank, row in enumerate(rows, 1)]
