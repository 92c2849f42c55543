"""The one loop: logging, evaluating, saving and stopping, for any algorithm on any backend."""

import contextlib
import logging
import math
import time
from collections.abc import Callable

import attrs
from rich.progress import MofNCompleteColumn, TextColumn

from registry.schema import TrainConfig
from trainers.checkpoint.manifest import Facts
from trainers.checkpoint.names import best_step
from trainers.core.batch import Metrics
from trainers.errors import (
    DivergedError,
    NoBatchError,
    SkippedUpdate,
    StalledError,
    StepAbandoned,
    Stopped,
    WorkersLostError,
)
from trainers.runs.hyperband import Hyperband
from trainers.runs.interface import Training
from trainers.runs.run import Run
from trainers.runs.saver import Saver
from trainers.runs.tally import Tally
from trainers.runs.tracking import Tracker
from trainers.system import compile_cache, console, watchdog
from trainers.system.signals import StopRequest

log = logging.getLogger(__name__)


@attrs.define(kw_only=True)
class Loop:
    """The training loop.

    `step` counts the finished steps. `check_lock` raises if the run's folder is no longer ours. `records` go
    into each checkpoint's manifest. `is_pruned` is set if the run's sweep has ended it early.
    """

    training: Training
    config: TrainConfig
    run: Run
    tracker: Tracker
    check_lock: Callable[[], None]
    step: int
    tally: Tally
    records: Facts = attrs.Factory(Facts)
    is_pruned: bool = attrs.field(init=False, default=False)
    _hyperband: Hyperband | None = attrs.field(init=False, factory=Hyperband.of_this_process)
    _saver: Saver = attrs.field(
        init=False, default=attrs.Factory(lambda self: Saver(self.run, self.config, self.check_lock), takes_self=True)
    )
    _saved_step: int = attrs.field(init=False, default=attrs.Factory(lambda self: self.step, takes_self=True))

    def run_to_the_end(self, stop: StopRequest) -> None:
        try:
            self._run(stop)
        except StalledError:
            raise  # it may be the save that hangs
        except Exception as error:
            try:
                if isinstance(error, NoBatchError):
                    self._save()
                self._saver.wait()
            except Exception as second:
                log.log(logging.DEBUG if isinstance(second, WorkersLostError) else logging.WARNING, "%s", second)
            raise
        if not self.tally.skipped_in_a_row:
            self.run.prune(self.config)  # a launch that was killed while it pruned may have had no step left to take

    def _run(self, stop: StopRequest) -> None:
        first_step, total = self.step, self.config.num_train_steps
        with console.progress_bar(MofNCompleteColumn(), TextColumn("loss {task.fields[loss]:.4f}")) as bar:
            task = bar.add_task(self.run.path.name, total=total, completed=self.step, loss=math.nan)
            with contextlib.suppress(StepAbandoned):
                self._catch_up()
                while self.step < total and not (stop.received or self.is_pruned):
                    metrics = self._take_step()
                    bar.update(task, completed=self.step, loss=metrics.get("loss", math.nan))
                    self._conclude_step()
                    if self.step == first_step + 1:
                        compile_cache.seal()
            stopped_by = stop.received if self.step < total or self.tally.owes_row else None
            if stopped_by:
                self.tracker.announce_stop(stopped_by)  # first, as the scheduler may not wait for the save
            self._save()
            self._saver.wait()
        if stopped_by:
            raise Stopped(stopped_by, self.step)

    def _catch_up(self) -> None:
        """Evaluate the untrained model, or the step whose evaluation gave way to a signal."""
        if self._hyperband and (last := self.run.metrics[-1:]) and last[0]["step"] == self.step:
            self._ask_sweep(last[0])  # a pruned trial may have been killed after its save
        if self.step == 0 and (untrained := self._evaluate()):
            self._log(untrained)
        elif self.tally.owes_row and self.run.latest.get("step") != self.step:
            self._conclude_step()
        elif self.tally.owes_row:  # an earlier launch from this checkpoint has written it
            self.tally.take_row()
            self.tally.owes_row = False

    def _conclude_step(self) -> None:
        config, self.tally.owes_row = self.config, True
        validation = self._evaluate() if self._is_due(config.eval_interval) else {}
        self.tally.owes_row = False
        if validation or self._is_due(config.log_interval):
            with watchdog.phase("taking the metrics"):
                self._log(self.tally.take_row() | self.training.inspect(self.step) | validation)
        is_best = validation and config.keep_best and best_step(self.run.metrics) == self.step
        if is_best or self._is_due(config.save_interval):
            self._save()
        self._saver.poll()

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 or self.step == self.config.num_train_steps

    def _take_step(self) -> Metrics:
        start, metrics = time.perf_counter(), {}
        try:
            with watchdog.phase(f"taking step {self.step + 1}"):
                metrics = self.training.step(self.step)
        except SkippedUpdate as skipped:
            log.warning("Step %d was skipped. %s", self.step + 1, skipped)
            self.tally.skip()
            count = self.tally.skipped_in_a_row
            if count >= min(self.config.max_skipped_steps, self.config.num_train_steps):
                raise DivergedError(
                    f"{count} steps in a row were skipped, the last being {self.step + 1}. {skipped} Check those "
                    "samples and the statistics, or lower the learning rate."
                ) from None
        else:
            self.tally.add(metrics | {"step_seconds": time.perf_counter() - start})
        self.step += 1
        return metrics

    def _evaluate(self) -> Metrics:
        with watchdog.phase("evaluating"):
            return self.training.evaluate()

    def _log(self, metrics: Metrics) -> None:
        self.check_lock()
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            log.warning("Not finite at step %d, and left out of its row: %s.", self.step, ", ".join(broken))
        row = {name: value for name, value in metrics.items() if name not in broken}
        self.tracker.log(self.step, row, self.training.take_samples())
        self._ask_sweep(row)

    def _ask_sweep(self, row: Metrics) -> None:
        if self._hyperband and self._hyperband.metric in row and 0 < self.step < self.config.num_train_steps:
            self.is_pruned = self._hyperband.ends(self.run, self.step)

    def _save(self) -> None:
        if self.step != self._saved_step:
            # Weights whose last step was skipped may be past saving, so they replace no older ones.
            facts: Facts = {"tally": self.tally.to_json(), **self.records}
            self._saver.save(self.training, self.step, facts, prune=not self.tally.skipped_in_a_row)
            self._saved_step = self.step
