"""One optimizer update, from any number of micro-batches."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trainers.backends.interface import Learner, Objective
from trainers.backends.placement import Placement
from trainers.core.batch import Arrays
from trainers.system import watchdog


class Update(NamedTuple):
    """What an update has measured, over the whole team.

    Attributes:
        losses: The loss of each row.
        sums: The objective's further values, each summed over all rows.
        grad_norm: The gradient's norm before clipping.
    """

    losses: list[float]
    sums: dict[str, float]
    grad_norm: float

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.losses)

    @property
    def was_applied(self) -> bool:
        """Whether the weights were updated.

        A loss that is not finite makes the gradient so too, and the step is discarded.
        """
        return math.isfinite(self.grad_norm)


def update(
    learner: Learner,
    objective: Objective,
    micro_batches: Iterable[Arrays],
    placement: Placement,
    *,
    weight: float | Sequence[float],
    learning_rate: float,
    max_norm: float,
) -> Update:
    """Update the weights along the sum of the micro-batches' gradients, each times `weight` or its own of those.

    All processes must have equally many micro-batches.
    """
    weights = iter(weight) if isinstance(weight, Sequence) else itertools.repeat(weight)
    pending = [learner.accumulate(objective, batch, next(weights)) for batch in watchdog.paced(micro_batches)]
    grad_norm = learner.descend(learning_rate, max_norm)
    if not pending:
        return Update([], {}, grad_norm)
    losses = placement.gather([loss for result in pending for loss in result.losses.tolist()])
    own = {name: sum(value for result in pending for value in result.sums[name].tolist()) for name in pending[0].sums}
    totals = placement.total(np.array(list(own.values()))).tolist() if own else []
    return Update(losses, dict(zip(own, totals, strict=True)), grad_norm)
