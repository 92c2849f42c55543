"""The trials of a sweep, and their checks.

A trial's folder is named after what decides its result, so the same command finds each trial where it was left.
"""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

import registry
from registry import code, comparable, overrides
from registry.command_line import Request
from registry.flat import flat_fingerprint
from robots.errors import Findings, UserError
from trainers.algorithms.interface import algorithm_of
from trainers.launch.preflight import Preflight
from trainers.runs import wandb_agent
from trainers.runs.run import Run, named
from trainers.studies import jobs
from trainers.studies.launchers import Resources
from trainers.studies.listing import recorded_values
from trainers.studies.queue import Queue

DONE = ("finished", "pruned")


@attrs.define(eq=False)
class Trial:
    """One run of a sweep.

    Attributes:
        values: The swept values.
        state: The run's, or "waiting", or "failed" if it was refused.
        job_id: The id of its job, while it has one.
    """

    values: dict[str, Any]
    config: registry.TrainConfig
    state: str = "waiting"
    job_id: str | None = None

    @property
    def run(self) -> Run:
        return Run.of(self.config)


class Planner:
    """Builds and checks the trials of the sweep `name`."""

    def __init__(self, name: str, resources: Resources) -> None:
        self._name, self._resources, self._queue = name, resources, Queue()
        self._opened: tuple[object, Any] = None, None  # trials mostly share their data, which is slow to check

    def plan(self, drawn: Sequence[tuple[Request, Mapping[str, Any]]]) -> list[Trial]:
        """The distinct trials, each from its entry and values. Each problem is raised once, with its first trial."""
        trials: dict[Run, Trial] = {}
        problems: dict[str, str] = {}
        for request, given in drawn:
            try:
                trial = self.trial(request, given)
                if trials.setdefault(trial.run, trial) is trial:
                    self.check(trial)
            except UserError as error:
                for problem in error.problems:
                    problems.setdefault(problem, f"With {describe(given) or request.base.name}: {problem}")
        if problems:
            raise UserError(*problems.values())
        return list(trials.values())

    def trial(self, request: Request, given: Mapping[str, Any]) -> Trial:
        values = overrides.read_values(given, findings := Findings(), switches=["tiny"], base=request.base)
        with findings.check():
            config = jobs.for_devices(request.config_to_train(dict(values)), self._resources)
        findings.raise_if_any()
        if self._resources.launcher == "ray" and config.cluster.address:
            raise UserError("With --launcher ray, each trial runs on one node. Name the cluster in RAY_ADDRESS.")
        config = wandb_agent.in_sweep(config, config.exp_name or self._name, values)
        flat = registry.flatten(config)
        values = {path: flat.get(path, value) if path != "data.robot" else value for path, value in values.items()}
        # Swept fields count too, even those that only concern operation, such as the backend.
        identity = flat_fingerprint({"results": registry.fingerprint(config), "swept": values})
        prefix = config.exp_name or re.sub(r"[^\w.]+", "-", self._name).strip("-.") or "sweep"
        config = named(config, f"{prefix[:150].encode()[:246].decode(errors='ignore')}-{identity[:8]}")
        run = Run.of(config)
        if job_id := self._queue.job_of(run):
            if config.overwrite or self._resources.launcher != "slurm":
                raise UserError(f"{run.path} has Slurm's job {job_id}. Stop it with `trainbook cancel`, or let it end.")
            return Trial(values, config, "running", job_id)
        if not run.exists or config.overwrite:
            return Trial(values, attrs.evolve(config, resume=False))
        return Trial(values, attrs.evolve(config, resume=True), run.state)

    def check(self, trial: Trial) -> None:
        config = trial.config
        if trial.state in DONE and not config.allow_changed_code:
            recorded = recorded_values(trial.run)
            if edited := [path for path, now in code.digests(config).items() if recorded.get(path, now) != now]:
                raise UserError(
                    f"Your code has changed since trials of this sweep finished: {', '.join(edited)}. Pass another "
                    "--exp-name or --overwrite to run all anew, or --allow-changed-code to keep them."
                )
        if trial.state not in DONE and not trial.job_id:
            known = self._opened[1] if self._opened[0] == config.data else None
            self._opened = config.data, Preflight(config, fetch=False, data=known).data


def doubts(metric: str, trials: Sequence[Trial]) -> Iterator[str]:
    """Why the trials cannot be ranked by `metric`: none will log it, or it does not compare."""
    known = [algorithm_of(trial.config).metrics(trial.config) for trial in trials]
    if not any(own is None or any(fnmatch.fnmatchcase(metric, name) for name in own) for own in known):
        names = sorted({name for own in known for name in own or () if "*" not in name})
        needs = " Validation needs --data.val-fraction." * ("val" in metric and "val_loss" not in names)
        yield f"No trial will log {metric}, so none can be ranked. They log: {', '.join(names)}.{needs}"
    is_done = all(trial.state in DONE for trial in trials)
    flats = [recorded_values(trial.run) if is_done else code.with_code(trial.config) for trial in trials]
    if text := comparable.warning(metric, flats):
        yield text


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{path}={value!r}" for path, value in values.items())
