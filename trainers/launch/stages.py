"""Takes a run through its stages: preflight, loading the model, run folder, loop."""

import contextlib
import functools
import gc
import logging
from pathlib import Path

import attrs
from filelock import FileLock

from registry.schema import TrainConfig
from robots.errors import UserError
from trainers.algorithms.interface import Ingredients, PolicyIngredients, algorithm_of
from trainers.backends import interface as backends
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.manifest import Facts
from trainers.checkpoint.store import DamagedError
from trainers.core import cluster as request
from trainers.core.batch import BatchShape
from trainers.errors import LockLostError, RunFailedError, Stopped, WorkersLostError
from trainers.launch import checks, origins
from trainers.launch.cluster import rendezvous
from trainers.launch.preflight import Preflight
from trainers.launch.starter import Starter
from trainers.models import memory
from trainers.models.interface import family_of
from trainers.runs import provenance, resuming, wandb_agent
from trainers.runs.interface import Training
from trainers.runs.lock import RunLock
from trainers.runs.loop import Loop
from trainers.runs.run import LOG, Run, as_stored
from trainers.runs.tracking import Tracker
from trainers.system import console
from trainers.system.assets import digests
from trainers.system.signals import stop_requests
from trainers.system.watchdog import Watchdog

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> Run:
    """Train the config, and return the finished run.

    Raises:
        UserError: The run was refused, and its folder was not touched.
        RunFailedError: The run failed on the way. Its checkpoints so far are intact.
        Stopped: A signal ended the run, after it was saved.
    """
    return _train(wandb_agent.as_trial(config))


def _train(config: TrainConfig) -> Run:
    nodes = request.nodes(config)
    if not nodes:
        _train_prerequisites(config)
    with console.transcript() as transcript:
        if nodes and nodes.rank:
            return rendezvous.follow(config, nodes)
        with (
            rendezvous.Door(config, nodes.size) if nodes else contextlib.nullcontext() as door,
            Watchdog(config.stall_seconds) as watchdog,
            Starter(door) as starter,
        ):
            ingredients, training = _prepare(config, starter)
            inputs = ingredients.identify()
            ingredients = attrs.evolve(ingredients, config=origins.pinned(ingredients, inputs["weights"]))
            config, run = ingredients.config, Run.of(ingredients.config)
            launch = provenance.describe_launch(
                config,
                training.devices,
                inputs,
                resumed=ingredients.resumed,
                changes=ingredients.changes,
                damaged=ingredients.damaged,
            )
            records = origins.records(ingredients, launch)
            digests.remember()
            with run.locked() as lock:
                resuming.check_unchanged(run, config, ingredients.first_step, ingredients.damaged)
                try:
                    run.begin(config, ingredients.first_step, ingredients.damaged)
                    transcript.write_to(run.path / LOG)
                    provenance.record(run, launch)
                except OSError as error:
                    _record_early_end(run, error)
                    raise
                watchdog.before_exit = functools.partial(_record_early_end, run)
                _run(training, ingredients, starter, lock, records)
    return run


def dry_run(config: TrainConfig) -> None:
    """Run the checks that need neither the network nor a framework. Nothing is written."""
    with console.transcript():
        checked = Preflight(attrs.evolve(config, exp_name=config.exp_name or "unnamed"), fetch=False)
        if isinstance(checked.ingredients, PolicyIngredients):
            log.info("Statistics: %s.", checked.ingredients.statistics.file)
            origins.name_conventions(checked.ingredients)
        unchecked = [f"{what} (yet to be fetched or made)" for what in checked.pending] + ["the device's memory"]
        log.info("Found no problem with %s. Not checked: %s.", config.name, ", ".join(unchecked))


def _train_prerequisites(config: TrainConfig) -> None:
    """Train the runs that this one needs first, if it has passed its first checks and still lacks something.

    A stopped prerequisite goes on where it was.
    """
    algorithm = algorithm_of(config)
    for earlier in algorithm.prerequisites(config):
        with console.transcript():
            if Preflight(config, fetch=False).ingredients:
                return
        folder = Run.of(earlier).path
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.making"):
            if earlier in algorithm.prerequisites(config):  # unless another launch has finished it meanwhile
                with console.transcript(keep=False):
                    log.info("First training the starting weights, in %s.", folder)
                _train(earlier)


def _prepare(config: TrainConfig, starter: Starter) -> tuple[Ingredients, Training]:
    """Run preflight and load the model.

    Damage to a checkpoint's arrays shows only as they load. The checks then start over, with the checkpoint before.
    """
    damaged: list[Path] = []
    while True:
        ingredients = _gather(config, damaged)
        try:
            return ingredients, starter.start(ingredients)
        except DamagedError as error:
            if not ingredients.resumed or ingredients.resumed.folder.parent != Run.of(config).path.resolve():
                raise
            resuming.report_damage(error)
            damaged = [*ingredients.damaged, ingredients.resumed.folder]
        gc.collect()  # frees the device of what was loaded


def _gather(config: TrainConfig, damaged: list[Path]) -> Ingredients:
    local = Preflight(config, fetch=False, damaged=damaged)
    checks.try_saving(config)
    if (ingredients := local.ingredients) is None:
        if not request.is_wanted(config) and (outline := family_of(config.model).outline(config)):
            # A device that cannot hold even the state should not cost the user a download first.
            memory.fit(attrs.evolve(outline, shape=BatchShape((), 8, 1)), backends.load(config.backend).device())
        ingredients = Preflight(config, fetch=True, data=local.data, damaged=damaged).ingredients
        assert ingredients is not None
    for change in ingredients.changes:
        log.warning("The run continues with a change to %s.", resuming.describe(change))
    origins.adopt_parent(ingredients)
    return ingredients


def _run(training: Training, ingredients: Ingredients, starter: Starter, lock: RunLock, records: Facts) -> None:
    config, run = ingredients.config, Run.of(ingredients.config)
    with contextlib.ExitStack() as trackers:  # closed last: the status must not wait for an upload
        try:
            with stop_requests() as stop:
                tracker = trackers.enter_context(Tracker(run, config, ingredients.first_step))
                while True:
                    try:
                        loop = Loop(
                            training=training,
                            config=config,
                            run=run,
                            tracker=tracker,
                            check_lock=lock.check,
                            step=ingredients.first_step,
                            tally=resuming.saved_tally(ingredients.resumed),
                            records=records,
                        )
                        loop.run_to_the_end(stop)
                        if not loop.is_pruned:
                            training.finish(run)
                        break
                    except WorkersLostError as cause:
                        ingredients = _rewound(ingredients, run)
                        log.warning("%s All start again from step %d.", cause, ingredients.first_step)
                    training = starter.start(ingredients)
                    lock.check()
                    run.begin(as_stored(config), ingredients.first_step)
                    tracker.rewind(ingredients.first_step)
            run.set_status("pruned" if loop.is_pruned else "finished", loop.step)
        except LockLostError:
            raise
        except BaseException as error:
            lock.check()  # the new owner removes our drafts, which fails a save in other ways
            _record_early_end(run, error)
            if isinstance(error, UserError | OSError | RunFailedError):
                kept = f"Its newest checkpoint is {run.checkpoint}." if run.checkpoint else "It has no checkpoint."
                raise RunFailedError(f"The run failed: {error}\n{kept}") from error
            raise
    log.info("%s at step %d: %s", "Ended early by its sweep" if loop.is_pruned else "Finished", loop.step, run.path)


def _rewound(ingredients: Ingredients, run: Run) -> Ingredients:
    return attrs.evolve(ingredients, resumed=Checkpoint(run.checkpoint)) if run.checkpoint else ingredients


def _record_early_end(run: Run, error: BaseException) -> None:
    stopped = isinstance(error, Stopped | KeyboardInterrupt)
    log.error("%s", error, exc_info=None if stopped else error)
    with contextlib.suppress(OSError):  # a full disk must not hide its own error
        run.set_status("stopped" if stopped else "failed", max(run.steps, default=0), reason=str(error))
