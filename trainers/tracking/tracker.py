"""Hands each row of metrics to every place that keeps it."""

import json
import logging
from collections.abc import Mapping

from registry.schema import TrainConfig
from trainers.run import METRICS, Run
from trainers.tracking.tensorboard_sink import TensorBoardSink
from trainers.tracking.wandb_sink import WandbSink

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, run: Run, config: TrainConfig, first_step: int) -> None:
        self._file, self._events = run.path / METRICS, run.path / "tensorboard"
        self._sinks: list[TensorBoardSink | WandbSink] = [TensorBoardSink(self._events, first_step)]
        if config.wandb_enabled:
            self._sinks.append(WandbSink(run, config))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        log.info("step %d: %s", step, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
        for sink in self._sinks:
            sink.log(step, metrics)

    def rewind(self, step: int) -> None:
        """The run goes back to an earlier checkpoint. wandb keeps the rows that it has."""
        self._sinks[0].close()
        self._sinks[0] = TensorBoardSink(self._events, step)

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
