"""Trains a chain of entries, each from a checkpoint of the one before it, and evaluates the last."""

import logging
import signal
import time
from collections.abc import Iterator, Mapping

import attrs

import registry
from registry import code
from registry.command_line import Request
from registry.diff import changes
from registry.flat import affects_results
from robots.errors import UserError
from robots.suites import suite
from trainers.errors import RunFailedError, Stopped
from trainers.launch.preflight import Preflight, as_new
from trainers.runs import evaluations
from trainers.runs.run import Run
from trainers.studies import jobs
from trainers.studies.launchers import Job, Launcher
from trainers.studies.listing import recorded_values
from trainers.studies.queue import Queue
from trainers.system.signals import stop_requests

log = logging.getLogger(__name__)

REPLAY = "replay"

_OF_THE_LAST = ("run_dir", "evaluations", "resume_from", "policy_metadata")


def stages(request: Request) -> list[registry.TrainConfig]:
    """The configs to train, first to last.

    Overrides are the last stage's. `--tiny`, `--seed` and those that only concern operation hold for all stages.
    """
    shared = {
        path: value
        for path, value in request.values.items()
        if path in ("tiny", "seed") or ("." not in path and path not in _OF_THE_LAST and not affects_results(path))
    }
    found: list[registry.TrainConfig] = []
    while True:
        link = request.values.get("weight_loader.params_path", request.base.weight_loader.params_path)
        config = request.config_to_train(
            {"weight_loader.params_path": link} if registry.WeightLoader(params_path=link).entry else {}
        )
        if config.name in (names := [own.name for own in found]):
            raise UserError(f"These entries start from each other in a circle: {', '.join(names)}. Change one.")
        found.insert(0, config)
        if not config.weight_loader.entry:
            return found
        request = attrs.evolve(request, base=registry.get(config.weight_loader.entry[0]), values=shared)


def run(configs: list[registry.TrainConfig], launcher: Launcher, *, dry_run: bool) -> Run:
    """Train each stage that is missing, unfinished or stale, and take the evaluations that the last one lacks."""
    configs = [jobs.for_devices(config, launcher.resources) for config in configs]
    for config in configs:
        _check_early(config)
        launcher.check(jobs.training(config, {}))
    environment, is_waiting = {} if dry_run else jobs.freeze_code(configs), False
    for config in configs:
        run = Run.of(config)
        if job_id := not dry_run and Queue().job_of(run):
            log.info("%s: waiting for its job %s.", config.name, job_id)
            _wait(launcher, job_id, run)
        stale = [] if is_waiting or config.overwrite else list(_staleness(config, run))
        is_done = run.exists and run.state == "finished" and run.status["step"] == config.num_train_steps
        if is_done and not (stale or is_waiting or config.overwrite):
            log.info("%s: up to date in %s.", config.name, run.path)
            continue
        plan = f"stale, as {', '.join(stale)} changed" if stale else "to be resumed" if run.exists else "to be trained"
        log.info("%s: %s.", config.name, "waits for the stage before it" if is_waiting else plan)
        if is_waiting := dry_run:
            continue
        if stale:
            aside = next(
                path for path in evaluations.numbered(run.path.with_name(f"{run.path.name}.stale")) if not path.exists()
            )
            run.locked().check_free()
            if run.marks.exists():
                run.marks.rename(Run(aside).marks)
            log.info("The stale run is kept as %s.", run.path.rename(aside))
        config = attrs.evolve(config, resume=False, resume_or_start=not config.overwrite)
        Preflight(config, fetch=False)
        _wait(launcher, jobs.submit(launcher, job := jobs.training(config, environment), config), run)
        if not (run.exists and run.state == "finished"):
            raise RunFailedError(f"{config.name} did not finish{_output_of(job)}. The same command goes on from there.")
    for job, metric in () if dry_run else _evaluations(configs[-1], environment):
        _wait(launcher, jobs.submit(launcher, job), run)
        if not _is_evaluated(run, metric):
            raise RunFailedError(f"The evaluation for {metric} failed{_output_of(job)}.")
    return run


def _check_early(config: registry.TrainConfig) -> None:
    """Check a stage as far as that is possible before the one before it is trained."""
    for name in set(config.evaluations) - {REPLAY}:
        suite(name)
    Preflight(as_new(config, needs_weights=not config.weight_loader.entry), fetch=False)


def _staleness(config: registry.TrainConfig, run: Run) -> Iterator[str]:
    """What a new run of the config would have otherwise than `run`. More steps only extend a run."""
    if not (run.exists and run.launches):
        return
    ingredients = Preflight(as_new(config), fetch=True).ingredients
    assert ingredients is not None
    for change in changes(recorded_values(run), code.with_code(ingredients.config)):
        is_extension = change.path == "num_train_steps" and change.new >= run.status["step"]
        if change.affects_results and not change.absent and not is_extension:
            yield change.path
    if run.launches[-1]["data"]["fingerprint"] != ingredients.fingerprint:
        yield "the data"
    if run.launches[0]["weights"].get("sha256") != ingredients.identify()["weights"].get("sha256"):
        yield "the starting weights"


def _evaluations(config: registry.TrainConfig, environment: Mapping[str, str]) -> Iterator[tuple[Job, str]]:
    run, job = Run.of(config), jobs.training(config, environment)
    for name in config.evaluations:
        metric, words = "eval_action_error", [f"--plot={job.folder / 'replay.png'}"]
        if name != REPLAY:
            own = suite(name)
            trials = min(
                -(-(getattr(config.algorithm, "eval_episodes", 0) or 100) // own.num_tasks), own.stored_states or 10**5
            )
            out = next(path for path in evaluations.numbered(job.folder / "evaluation") if not path.exists())
            metric, words = f"eval_success_rate/{name}", [f"--sim={name}", f"--trials={trials}", f"--out={out}"]
        if not _is_evaluated(run, metric):
            log.info("%s: evaluating %s.", config.name, metric)
            yield (
                attrs.evolve(job, words=("eval", str(run.path), f"--backend={config.backend}", *words), devices=1),
                metric,
            )


def _is_evaluated(run: Run, metric: str) -> bool:
    return any((own["metric"], own["step"]) == (metric, run.steps[-1]) for own in evaluations.of(run))


def _wait(launcher: Launcher, job_id: str, run: Run) -> None:
    received: list[int] = []
    with stop_requests(received.append) as stop:
        while launcher.state(job_id) != "ended":
            launcher.cancel(job_id, received.pop()) if received else time.sleep(launcher.poll_seconds)
    if stop.received:
        raise Stopped(signal.Signals(stop.received), max(run.steps, default=0))


def _output_of(job: Job) -> str:
    return f", as {job.log} tells" * job.log.exists()
