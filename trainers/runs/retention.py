"""Which of a run's checkpoints are kept."""

from collections.abc import Mapping, Sequence
from typing import Any

from registry.schema import TrainConfig
from trainers.checkpoint.names import best_step


def expired(steps: Sequence[int], rows: Sequence[Mapping[str, Any]], config: TrainConfig) -> list[int]:
    best = best_step(rows, steps) if config.keep_best else None
    return [
        step
        for step in steps[: -config.keep_last]
        if step != best and (config.keep_period is None or step % config.keep_period)
    ]
