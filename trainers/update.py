"""One optimizer update, from any number of micro-batches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trainers.backend import Learner
from trainers.leaves import Leaf
from trainers.pi0.inputs import FlowBatch


class DivergedError(RuntimeError):
    """The loss, the gradient or the weights are not finite."""


class Update(NamedTuple):
    loss: float
    grad_norm: float  # before clipping


def update(
    learner: Learner, micro_batches: Sequence[FlowBatch], trained: Sequence[Leaf], learning_rate: float, max_norm: float
) -> Update:
    """Step along the mean gradient of equally large micro-batches, clipped to `max_norm`."""
    losses = [learner.accumulate(batch, 1 / len(micro_batches)) for batch in micro_batches]
    grad_norm = learner.norm("gradient", trained)
    loss = math.fsum(map(float, losses)) / len(losses)
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        raise DivergedError(f"The loss is {loss} and the gradient's norm is {grad_norm}.")
    learner.apply(learning_rate, max_norm / max(grad_norm, max_norm))
    return Update(loss, grad_norm)
