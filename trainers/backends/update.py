"""One optimizer update, from any number of micro-batches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainers.backends.interface import Learner, State, TrainingBatch
from trainers.system import watchdog


class Update(NamedTuple):
    losses: list[float]  # of each sample
    grad_norm: float  # before clipping

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def update(
    learner: Learner,
    micro_batches: Sequence[TrainingBatch],
    learning_rate: float,
    max_norm: float,
    gather: Callable[[list[float]], list[float]] = list,
) -> Update:
    """Step along the mean gradient of equally large micro-batches, clipped to `max_norm`, if it is finite.

    Args:
        gather: Joins this process's losses with those of the others, which have other rows of the batch.
    """
    pending = [learner.accumulate(batch, 1 / len(micro_batches)) for batch in watchdog.paced(micro_batches)]
    grad_norm = learner.descend(learning_rate, max_norm)
    return Update(gather([loss for losses in pending for loss in losses.tolist()]), grad_norm)


def apply_if_finite(state: State, loss: float, grad_norm: float, learning_rate: float, max_norm: float) -> bool:
    """Step along the gradient sum, clipped to `max_norm`, or else discard it."""
    if is_finite := math.isfinite(loss) and math.isfinite(grad_norm):
        state.apply(learning_rate, max_norm / max(grad_norm, max_norm))
    else:
        state.discard()
    return is_finite
