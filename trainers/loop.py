"""The one loop: logging, evaluating, saving and stopping, for any algorithm on any backend."""

import logging
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Protocol

from rich.progress import MofNCompleteColumn, TextColumn

from registry.schema import TrainConfig
from trainers import console
from trainers.checkpoint import state
from trainers.errors import Stopped
from trainers.run import Run, as_stored
from trainers.signals import stop_requests
from trainers.tracking import Tracker

log = logging.getLogger(__name__)

Metrics = dict[str, float]


class Algorithm(Protocol):
    def step(self, step: int) -> Metrics:
        """Take the step that follows `step` finished ones. Its metrics are averaged until the next row."""

    def inspect(self, step: int) -> Metrics:
        """The metrics that are taken only for a row, after `step` steps."""

    def evaluate(self) -> Metrics: ...

    def contents(self) -> state.Contents:
        """What a checkpoint of this moment holds."""


def run_steps(algorithm: Algorithm, config: TrainConfig, run: Run, tracker: Tracker, first_step: int) -> None:
    total = config.num_train_steps
    bar = console.progress_bar(MofNCompleteColumn(), TextColumn("loss {task.fields[loss]:.4f}"))
    with stop_requests() as stop, bar:
        task = bar.add_task(config.exp_name or "", total=total, completed=first_step, loss=float("nan"))
        if first_step == 0 and (untrained := algorithm.evaluate()):
            tracker.log(0, untrained)
        window: list[Metrics] = []
        for step in range(first_step + 1, total + 1):
            start = time.perf_counter()
            window.append(algorithm.step(step - 1) | {"step_seconds": time.perf_counter() - start})
            bar.update(task, completed=step, loss=window[-1]["loss"])

            stopping = stop.received if step < total else None
            evaluating = step % config.eval_interval == 0 or step == total
            if evaluating or stopping or step % config.log_interval == 0:
                tracker.log(
                    step, _means(window) | algorithm.inspect(step) | (algorithm.evaluate() if evaluating else {})
                )
                window.clear()
            if stopping or step % config.save_interval == 0 or step == total:
                _save(algorithm, config, run, step)
            if stopping:
                raise Stopped(stopping, step)


def _means(window: Sequence[Mapping[str, float]]) -> Metrics:
    return {name: fmean(metrics[name] for metrics in window) for name in window[-1]}


def _save(algorithm: Algorithm, config: TrainConfig, run: Run, step: int) -> None:
    start = time.perf_counter()
    state.save(run.path / str(step), step, as_stored(config), algorithm.contents())
    run.prune(config.keep_period)
    run.set_status("running", step)
    log.info("Saved %s in %.1f s.", run.path / str(step), time.perf_counter() - start)
