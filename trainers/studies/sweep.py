"""Running a sweep's trials on this machine, one after another.

A sweep keeps no state of its own. A trial's folder is named after what decides its result, so running the same command
again finds each trial where it was left.
"""

import ctypes
import fnmatch
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import registry
from registry import code, comparable, overrides
from registry.flat import flat_fingerprint
from registry.sources import recorded_code
from robots.errors import Findings, UserError
from trainers.algorithms.interface import algorithm_of
from trainers.launch.preflight import Preflight
from trainers.runs import wandb_agent
from trainers.runs.run import Run, named
from trainers.studies.comparison import recorded_values
from trainers.system.signals import stop_requests

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


@attrs.define
class Trial:
    """One run of a sweep.

    `values` are the swept ones. `state` is the run's, or "waiting", or "failed" if it was refused.
    """

    values: dict[str, Any]
    config: registry.TrainConfig
    state: str = "waiting"

    @property
    def run(self) -> Run:
        return Run.of(self.config)


def plan(
    name: str,
    drawn: Sequence[Mapping[str, Any]],
    configure: Callable[[dict[str, Any]], registry.TrainConfig],
    base: registry.TrainConfig | None = None,
) -> list[Trial]:
    """Build and check every trial, and raise each distinct problem once, with the first trial that has it.

    Args:
        configure: Gives the config for a trial's values.
        base: The entry, whose kinds and transforms tell the types of the values.
    """
    trials: dict[Path, Trial] = {}
    problems: dict[str, str] = {}
    opened: tuple[object, Any] = None, None  # trials mostly share their data, which is slow to check
    for given in drawn:
        findings = Findings()
        values = overrides.read_values(given, findings, switches=["tiny"], base=base)
        with findings.check():
            trial = _trial(name, values, configure(dict(values)))
            if trials.setdefault(trial.run.path, trial) is trial and trial.state != "finished":
                known = opened[1] if opened[0] == trial.config.data else None
                opened = trial.config.data, Preflight(trial.config, fetch=False, data=known).data
        for problem in findings.problems:
            problems.setdefault(problem, f"With {describe(given)}: {problem}")
    if problems:
        raise UserError(*problems.values())
    return list(trials.values())


def run_trials(trials: Sequence[Trial]) -> signal.Signals | None:
    """Run the unfinished trials, each in a process of its own. Returns the signal that stopped the sweep, if any."""
    running: list[subprocess.Popen] = []

    def forward(received: int) -> None:
        if running:
            running[-1].send_signal(received)

    with (
        stop_requests(forward) as stop,
        tempfile.TemporaryDirectory() as folder,
    ):
        for number, trial in enumerate(trials, 1):
            if stop.received:
                break
            if trial.state == "finished":
                log.info("Trial %d of %d finished earlier: %s", number, len(trials), describe(trial.values))
                continue
            log.info("Trial %d of %d: %s", number, len(trials), describe(trial.values))
            (file := Path(folder) / "trial.json").write_text(registry.to_json(trial.config), encoding="utf-8")
            running.append(_start(file))
            status = running[-1].wait()
            trial.state = "finished" if status == 0 else "stopped" if stop.received else "failed"
            if trial.state == "failed":
                log.warning("Trial %d failed with exit status %d. Going on.", number, status)
    return stop.received


def doubts(metric: str, trials: Sequence[Trial]) -> Iterator[str]:
    """Why the trials cannot be ranked by `metric`: none will log it, or it does not compare."""
    known = [algorithm_of(trial.config).metrics(trial.config) for trial in trials]
    if not any(own is None or any(fnmatch.fnmatchcase(metric, name) for name in own) for own in known):
        names = sorted({name for own in known for name in own or () if "*" not in name})
        needs = " Validation needs --data.val-fraction." * ("val" in metric and "val_loss" not in names)
        yield f"No trial will log {metric}, so none can be ranked. They log: {', '.join(names)}.{needs}"
    flats = [
        recorded_values(trial.run) if trial.state == "finished" else code.with_code(trial.config) for trial in trials
    ]
    if text := comparable.warning(metric, flats):
        yield text


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{path}={value!r}" for path, value in values.items())


def _trial(sweep_name: str, values: dict[str, Any], config: registry.TrainConfig) -> Trial:
    config = wandb_agent.in_sweep(config, sweep_name, values)
    flat = registry.flatten(config)
    values = {path: flat.get(path, value) if path != "data.robot" else value for path, value in values.items()}
    # Swept fields count too, even those that only concern operation, such as the backend.
    identity = flat_fingerprint({"results": registry.fingerprint(config), "swept": values})
    prefix = config.exp_name or re.sub(r"[^\w.]+", "-", sweep_name).strip("-.") or "sweep"
    config = named(config, f"{prefix[:150].encode()[:246].decode(errors='ignore')}-{identity[:8]}")
    run = Run.of(config)
    if not run.exists or config.overwrite:
        return Trial(values, attrs.evolve(config, resume=False))
    recorded = recorded_code(run.path)
    edited = [path for path, now in code.digests(config).items() if recorded.get(path, now) != now]
    if edited and run.state == "finished" and not config.allow_changed_code:
        raise UserError(
            f"Your code has changed since trials of this sweep finished: {', '.join(edited)}. Pass another --exp-name "
            "or --overwrite to run all anew, or --allow-changed-code to keep them."
        )
    return Trial(values, attrs.evolve(config, resume=True), run.state)


def _start(config_file: Path) -> subprocess.Popen:
    """Start a trial's process.

    It hears signals only through this one, so that one Ctrl-C is not two, and dies with it.
    """
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "trainers.cli", "train", config_file],
        env={name: value for name, value in os.environ.items() if name not in wandb_agent.VARIABLES},
        stdout=sys.__stderr__,  # ours is for the result
        start_new_session=True,
        preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),
    )
