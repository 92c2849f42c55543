"""A run as a job: its frozen config and code, the record of where it was submitted, and stopping it."""

import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

import registry
from registry import frozen, places
from robots.errors import UserError
from robots.files import write_bytes, write_json
from trainers.checkpoint.names import json_object
from trainers.launch.preflight import Preflight
from trainers.runs import provenance
from trainers.runs.run import Run
from trainers.studies import launchers
from trainers.studies.launchers import Job, Launcher, Resources
from trainers.studies.queue import FOLDER, RECORD, REQUESTED, Queue

log = logging.getLogger(__name__)


def freeze_code(configs: Sequence[registry.TrainConfig]) -> dict[str, str]:
    """Freeze the user's code beside the first config's run, and return the variables that a job needs to use it."""
    named = {file for config in configs for file in config.algorithm.code_files.values()}
    files = [Path(places.located(file)).expanduser().resolve() for file in sorted(named)]
    return frozen.freeze(Run.of(configs[0]).path.parent / ".code", files, {"git": provenance.repository()})


def for_devices(config: registry.TrainConfig, resources: Resources) -> registry.TrainConfig:
    """The config with a worker for each GPU of a job, where it would otherwise leave all but one idle."""
    if (resources.gpus or 0) > 1 and config.backend == "torch" and not config.cluster.workers:
        workers = (resources.gpus or 1) * (resources.nodes or 1)
        return attrs.evolve(config, cluster=attrs.evolve(config.cluster, workers=workers))
    return config


def training(config: registry.TrainConfig, environment: Mapping[str, str]) -> Job:
    """The job that trains a config, or resumes it. `submit` writes the file that its command names."""
    run = Run.of(config)
    return Job(
        name=f"{config.name}.{run.path.name}",
        words=("train", str(run.path / FOLDER / REQUESTED)),
        folder=run.path / FOLDER,
        environment=environment,
        devices=config.cluster.workers or config.fsdp_devices,
    )


def check(config: registry.TrainConfig, launcher: Launcher) -> None:
    """Run preflight here, and refuse a run that has a job already."""
    if job_id := Queue().job_of(run := Run.of(config)):
        raise UserError(f"{run.path} has Slurm's job {job_id} already. `trainbook cancel` stops it.")
    Preflight(config, fetch=False)
    if launcher.detaches and launcher.resources.gpus is None:
        log.warning("The job asks for no GPU. Pass --gpus 1 for one, or --gpus 0 to mean that.")


def submit(launcher: Launcher, job: Job, config: registry.TrainConfig | None = None) -> str:
    """Submit a job, and record its id in its folder. `config` is the one that a `training` job trains."""
    if config:
        if config.overwrite and (run := Run.of(config)).exists:  # now, as a job that is queued again must not
            with run.locked():
                run.clear()
        config = attrs.evolve(config, resume=False, overwrite=False, resume_or_start=True)
        write_bytes(Path(job.words[1]), registry.to_json(config).encode())
    job.folder.mkdir(parents=True, exist_ok=True)
    first, job_id = json_object(job.folder / RECORD).get("first_submitted", time.time()), launcher.submit(job)
    write_json(job.folder / RECORD, {"launcher": launcher.resources.launcher, "id": job_id, "first_submitted": first})
    return job_id


def cancel(run: Run) -> bool:
    """Stop a run's job or its process on this machine after a save, and wait for that. False if it has neither."""
    queue = Queue()
    if job_id := queue.job_of(run):
        launcher = launchers.named(json_object(run.path / FOLDER / RECORD)["launcher"])(Resources())
        launcher.cancel(job_id, signal.SIGTERM)
        while (state := launcher.state(job_id)) != "ended":
            if state == "waiting":  # it has just queued itself again
                launcher.cancel(job_id, signal.SIGTERM)
            time.sleep(launcher.poll_seconds)
        return True
    if not (lock := run.locked()).seems_held:
        return False
    os.kill(lock.local_process(), signal.SIGTERM)
    while lock.seems_held:
        time.sleep(0.1)
    return True
