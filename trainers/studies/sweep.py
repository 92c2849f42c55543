"""Runs a sweep's trials through a launcher, several at a time.

Besides its runs, a sweep keeps only the points that a Bayesian search has chosen and the values at hyperband's bands.
So a sweep that was killed at any point goes on with the same command.
"""

import logging
import math
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import registry
from registry.command_line import Request
from registry.flat import flat_fingerprint
from registry.sweep_file import Sweep
from robots.errors import UserError
from robots.files import read_json, write_json
from trainers.runs.hyperband import Hyperband
from trainers.runs.run import Run
from trainers.studies import jobs, search
from trainers.studies.launchers import Launcher
from trainers.studies.trials import DONE, Planner, Trial, describe
from trainers.system.signals import stop_requests

log = logging.getLogger(__name__)

_POINTS = "points.json"


class Study:
    """One sweep over one or more entries. Making it checks every trial that is known by then, and writes nothing.

    Attributes:
        trials: The trials so far. A Bayesian search adds to them as it runs.
    """

    def __init__(self, sweep: Sweep, requests: Sequence[Request], launcher: Launcher, count: int | None, seed: int):
        self._sweep, self._request, self._launcher, self._seed = sweep, requests[0], launcher, seed
        self._planner, drawn = Planner(sweep.name, launcher.resources), sweep.trials(count, seed)
        self._count, self._points = len(drawn) * len(requests), list[search.Point]()
        self._tried: list[Trial | None] = []
        if sweep.method == "bayes":
            self._read_points(self._planner.trial(self._request, drawn[0]).config)
            drawn = [search.values_at(sweep.parameters, point) for point in self._points[: search.RANDOM_TRIALS]]
        self.trials = self._planner.plan([(request, values) for request in requests for values in drawn])
        for point in self._points:
            self._add(point)
        for trial in {jobs.training(own.config, {}).devices: own for own in self.trials}.values():
            launcher.check(jobs.training(trial.config, {}))

    def run(self) -> signal.Signals | None:
        """Run the unfinished trials. Returns the signal that stopped the sweep, if any."""
        environment = jobs.freeze_code([trial.config for trial in self.trials]) | self._begin()
        running = [trial for trial in self.trials if trial.job_id]
        started = {*running, *(trial for trial in self.trials if trial.state in DONE)}
        if done := len(started) - len(running):
            log.info("%d trial(s) finished earlier.", done)
        received: list[int] = []
        with stop_requests(received.append) as stop:
            while True:
                while received and (number := received.pop(0)):
                    for trial in running:
                        self._launcher.cancel(str(trial.job_id), number)
                running = [trial for trial in running if not self._has_ended(trial, is_stopped=bool(stop.received))]
                if not stop.received and len(running) < self._launcher.parallel and (new := self._next(started)):
                    started.add(new)
                    running.append(self._start(new, environment))
                elif running:
                    time.sleep(self._launcher.poll_seconds)
                else:
                    return stop.received

    def _start(self, trial: Trial, environment: dict[str, str]) -> Trial:
        total = self._count if self._points else len(self.trials)
        log.info("Trial %d of %d: %s", self.trials.index(trial) + 1, total, describe(trial.values) or trial.config.name)
        trial.job_id = jobs.submit(self._launcher, jobs.training(trial.config, environment), trial.config)
        trial.state = "running"
        return trial

    def _has_ended(self, trial: Trial, *, is_stopped: bool) -> bool:
        try:
            if self._launcher.state(str(trial.job_id)) != "ended":
                return False
        except UserError as error:  # a scheduler may be out of reach for a while, and its jobs go on
            log.warning("%s", error)
            return is_stopped
        state = trial.run.state if trial.run.exists else "failed"
        trial.job_id, trial.state = None, state if state in DONE else "stopped" if is_stopped else "failed"
        number, output = self.trials.index(trial) + 1, jobs.training(trial.config, {}).log
        if trial.state == "failed":
            log.warning("Trial %d failed%s. Going on.", number, f", as {output} tells" * output.exists())
        else:
            log.info("Trial %d is %s.", number, trial.state)
        return True

    def _next(self, started: set[Trial]) -> Trial | None:
        while True:
            if waiting := next((trial for trial in self.trials if trial not in started), None):
                return waiting
            if not 0 < len(self._points) < self._count:
                return None
            earlier = list(zip(self._points, map(self._result, self._tried), strict=True))
            self._points.append(search.suggest(self._sweep.parameters, earlier, self._seed))
            write_json(self._folder / _POINTS, self._points)
            if (trial := self._add(self._points[-1])) and trial.state in DONE:
                started.add(trial)

    def _add(self, point: search.Point) -> Trial | None:
        """Add the trial at a point, unless another point has given the same. None if its config is refused."""
        values, found = search.values_at(self._sweep.parameters, point), None
        try:
            trial = self._planner.trial(self._request, values)
            if (found := next((own for own in self.trials if own.run == trial.run), None)) is None:
                self._planner.check(trial)
                self.trials.append(found := trial)
        except UserError as error:
            log.warning("%s is left out: %s", describe(values), error)
        self._tried.append(found)
        return found

    def _result(self, trial: Trial | None) -> float | None:
        if trial and trial.state in ("waiting", "running"):
            return None
        value = trial.run.latest.get(str(self._sweep.metric)) if trial and trial.state in DONE else None
        return math.inf if value is None else -value if self._sweep.maximize else value

    def _read_points(self, config: registry.TrainConfig) -> None:
        self._folder = self._folder_for(config)
        if (file := self._folder / _POINTS).is_file() and not config.overwrite:
            self._points = read_json(file)[: self._count]
        while len(self._points) < min(self._count, search.RANDOM_TRIALS):
            earlier = [(point, None) for point in self._points]
            self._points.append(search.suggest(self._sweep.parameters, earlier, self._seed))

    def _begin(self) -> dict[str, str]:
        """Make the sweep's own folder ready, and return the variables that tell a trial of early stopping."""
        sweep, config = self._sweep, self.trials[0].config
        if not self._points:
            self._folder = self._folder_for(config)
        if config.overwrite:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._points and not (self._folder / _POINTS).exists():
            write_json(self._folder / _POINTS, self._points)
        if not sweep.bands:
            return {}
        rule = Hyperband(
            folder=str(self._folder),
            metric=str(sweep.metric),
            maximize=sweep.maximize,
            bands=sweep.bands,
            eta=sweep.eta,
        )
        return rule.environment

    def _folder_for(self, config: registry.TrainConfig) -> Path:
        """The folder of the sweep whose first trial has `config`. Another search space or metric has another."""
        space = {path: own.description for path, own in self._sweep.parameters.items()}
        identity = flat_fingerprint({"space": space, "metric": self._sweep.metric, "search": self._seed})
        return Run.of(config).path.parent / ".sweeps" / f"{config.exp_name}-{identity[:8]}"


def unfinished(trials: Sequence[Trial]) -> bool:
    return any(trial.state not in DONE for trial in trials)
