"""Takes a run's checkpoints to disk while it trains on, one at a time."""

import copy
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from registry.schema import TrainConfig
from robots.files import draft_of, publish_folder, sync
from trainers.checkpoint import state
from trainers.checkpoint.manifest import Facts
from trainers.errors import RunFailedError
from trainers.runs.interface import Training
from trainers.runs.run import METRICS, Run, as_stored
from trainers.system import watchdog
from trainers.system.threads import in_background

log = logging.getLogger(__name__)


class Saver:
    """Saves checkpoints in the background.

    Each is written under a hidden name and renamed once it is synced. Only then are older ones removed.

    Args:
        check_lock: Raises if the run's folder is no longer ours.
    """

    def __init__(self, run: Run, config: TrainConfig, check_lock: Callable[[], None]) -> None:
        self._run, self._config, self._check_lock = run, config, check_lock
        self._pending: Future[None] | None = None

    def save(self, training: Training, step: int, facts: Facts, *, prune: bool) -> None:
        """Begin a save, and return as soon as the state has been copied and training can go on."""
        self.wait()
        self._check_lock()
        start, destination = time.perf_counter(), self._run.path / str(step)
        draft = draft_of(destination)
        try:
            saving = training.save(draft)
        except BaseException as error:
            raise _given_up(draft, step, error) from error.__cause__
        if saving.progress:
            facts = facts | {"progress": copy.deepcopy(saving.progress)}
        stall = time.perf_counter() - start

        def publish() -> None:
            try:
                slices = saving.arrays.result()
                with watchdog.phase("finishing a checkpoint"):
                    state.seal(draft, step, as_stored(self._config), training.attachments, slices, facts)
                    sync(self._run.path / METRICS)  # a checkpoint must not outlive the rows that lead up to it
                    self._check_lock()
                    publish_folder(draft, destination)
            except BaseException as error:
                raise _given_up(draft, step, error) from error.__cause__
            log.info("Saved %s in %.1f s; training waited for %.1f s.", destination, time.perf_counter() - start, stall)
            self._run.set_status("running", step)
            if prune:
                self._run.prune(self._config)

        self._pending = in_background(publish)

    def poll(self) -> None:
        """Raise the error of a save that has failed by now."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def _given_up(draft: Path, step: int, error: BaseException) -> BaseException:
    """Free the draft's space, and give the error to raise."""
    if isinstance(error, KeyboardInterrupt):  # in a hurry; the next launch removes it
        return error
    shutil.rmtree(draft, ignore_errors=True)
    if not isinstance(error, OSError):
        return error
    return RunFailedError(
        f"Step {step} could not be saved. {error}. Make room in {draft.parent}, or lift its limit, and pass --resume."
    )
