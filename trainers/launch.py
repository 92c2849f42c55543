"""The way of a run: preflight, algorithm, run folder, loop."""

import contextlib
import logging

import attrs

from registry import fingerprint
from registry.schema import TrainConfig
from registry.schema.data import GENERATED
from robots.errors import UserError
from trainers import backend as backends
from trainers import console, provenance, resuming, wandb_agent
from trainers.errors import RunFailedError, Stopped
from trainers.loop import run_steps
from trainers.pi0 import memory
from trainers.pi0.inputs import BatchShape
from trainers.preflight import Ingredients, Preflight
from trainers.run import LOG, Run
from trainers.supervised import SupervisedTraining
from trainers.tracking import Tracker
from trainers.update import DivergedError
from trainers.workers import WorkerError

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> Run:
    """Train, and return the finished run.

    Raises:
        UserError: The run was refused, and its folder was not touched.
        RunFailedError: It failed on the way. Its checkpoints so far are intact.
        Stopped: A signal ended it, after it was saved.
    """
    with console.transcript() as transcript:
        ingredients = _gather(wandb_agent.named_for_trial(config))
        config, run = ingredients.config, Run.of(ingredients.config)
        with contextlib.closing(SupervisedTraining(ingredients)) as algorithm, run.locked():
            run.check_may_start(config)  # again: loading the weights took time
            if config.resume and max(run.steps, default=0) != algorithm.first_step:
                raise UserError(f"Another process saved a checkpoint in {run.path} meanwhile. Run the command again.")
            run.begin(config, algorithm.first_step)
            transcript.write_to(run.path / LOG)
            facts = {
                "fingerprint": fingerprint(config),
                "changes": [attrs.asdict(change) for change in ingredients.changes],
                "device": algorithm.device.name,
                "datasets": [str(dataset.metadata.root) for dataset in ingredients.data.datasets],
            }
            provenance.record_launch(run, algorithm.first_step, facts)
            try:
                with contextlib.closing(Tracker(run, config, algorithm.first_step)) as tracker:
                    run_steps(algorithm, config, run, tracker, algorithm.first_step)
                algorithm.finish(run)
            except BaseException as error:
                _record_early_end(run, error)
                if isinstance(error, UserError | OSError | DivergedError | WorkerError):
                    kept = f"Its newest checkpoint is {run.checkpoint}." if run.checkpoint else "It has no checkpoint."
                    raise RunFailedError(f"The run failed: {error}\n{kept}") from error
                raise
            run.set_status("finished", config.num_train_steps)
            log.info("Finished at step %d: %s", config.num_train_steps, run.path)
    return run


def dry_run(config: TrainConfig) -> None:
    """The checks that need neither the network nor a framework. Nothing is written."""
    with console.transcript():
        checked = Preflight(attrs.evolve(config, exp_name=config.exp_name or "unnamed"), fetch=False)
        if checked.ingredients:
            log.info("Statistics: %s.", checked.ingredients.statistics.file)
        unchecked = [f"{what} (yet to be fetched or made)" for what in checked.pending] + ["the device's memory"]
        log.info("Found no problem with %s. Not checked: %s.", config.name, ", ".join(unchecked))


def _gather(config: TrainConfig) -> Ingredients:
    if config.data.repo_id == GENERATED:
        log.info("Using a small generated dataset. Pass --data.repo-id to train on a real one.")
    local = Preflight(config, fetch=False)
    if (ingredients := local.ingredients) is None:
        # A device that cannot hold even the state should not cost the user a download first.
        memory.fit(config, BatchShape((), 8, config.model.action_horizon), backends.load(config.backend).device())
        ingredients = Preflight(config, fetch=True, data=local.data).ingredients
        assert ingredients is not None
    for change in ingredients.changes:
        log.warning("The run continues with a change to %s.", resuming.describe(change))
    return ingredients


def _record_early_end(run: Run, error: BaseException) -> None:
    stopped = isinstance(error, Stopped | KeyboardInterrupt)
    log.error("%s", error, exc_info=not stopped)
    with contextlib.suppress(OSError):  # a full disk must not hide its own error
        run.set_status("stopped" if stopped else "failed", max(run.steps, default=0), reason=str(error))
