"""Which of a run's checkpoints are kept."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from registry.schema import TrainConfig

# The first of these that a run logs is its measure, with the sign that makes more better.
_VALIDATION = {"success_rate": 1, "val_reward": 1, "val_loss": -1}


def best_step(rows: Sequence[Mapping[str, Any]], among: Collection[int] | None = None) -> int | None:
    """The step with the best validation. Among equals it is the latest, which has trained longest."""
    for name, sign in _VALIDATION.items():
        scores = [(sign * row[name], row["step"]) for row in rows if name in row and row["step"]]
        if scores:
            return max((score for score in scores if among is None or score[1] in among), default=(0, None))[1]
    return None


def expired(steps: Sequence[int], rows: Sequence[Mapping[str, Any]], config: TrainConfig) -> list[int]:
    best = best_step(rows, steps) if config.keep_best else None
    return [
        step
        for step in steps[: -config.keep_last]
        if step != best and (config.keep_period is None or step % config.keep_period)
    ]
