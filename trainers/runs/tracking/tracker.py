"""Sends each step's metrics and samples to the run's JSONL files, the log, TensorBoard and wandb."""

import json
import logging
import signal
from collections.abc import Mapping, Sequence
from typing import Any, Self

from registry.schema import TrainConfig
from trainers.runs.run import METRICS, SAMPLES, Run
from trainers.runs.tracking.tensorboard_sink import TensorBoardSink
from trainers.runs.tracking.wandb_sink import WandbSink

log = logging.getLogger(__name__)


class Tracker:
    """Logs a run's metrics and samples to all of its sinks. Leaving the context tells them how the run has ended."""

    def __init__(self, run: Run, config: TrainConfig, first_step: int) -> None:
        self._folder = run.path
        self._events = TensorBoardSink(run.path / "tensorboard", first_step)
        self._wandb = WandbSink(run, config) if config.wandb_enabled else None

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]] = ()) -> None:
        for name, rows in ((METRICS, [metrics]), (SAMPLES, samples)):
            if rows:
                with (self._folder / name).open("a") as file:
                    file.writelines(json.dumps({"step": step, **row}) + "\n" for row in rows)
        log.info("step %d: %s", step, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        self._events.log(step, metrics)
        if self._wandb:
            self._wandb.log(step, metrics, samples)

    def rewind(self, step: int) -> None:
        """Hide TensorBoard's values after `step`, when the run returns to that checkpoint. wandb keeps its rows."""
        self._events.close()
        self._events = TensorBoardSink(self._folder / "tensorboard", step)

    def announce_stop(self, received: signal.Signals) -> None:
        """Tell wandb if the signal is a scheduler's, so that a sweep queues this trial again."""
        if self._wandb and received in (signal.SIGTERM, signal.SIGUSR1):
            self._wandb.mark_preempted()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, cause: BaseException | None, _traceback: object) -> None:
        self._events.close()
        if self._wandb:
            self._wandb.close(cause)
