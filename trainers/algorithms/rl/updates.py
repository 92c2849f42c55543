"""Sums up the updates of one rollout as metrics."""

import collections
import logging
from collections.abc import Sequence

from trainers.backends.update import Update
from trainers.core.batch import Metrics
from trainers.errors import SkippedUpdate

log = logging.getLogger(__name__)


def summarize(updates: Sequence[Update], culprits: str = "") -> tuple[Metrics, dict[str, float]]:
    """The mean `loss` and `grad_norm` of the updates that were applied, and the totals of their sums.

    Args:
        culprits: What to say about the data of the first update that was skipped.

    Raises:
        SkippedUpdate: No update was applied.
    """
    applied = [update for update in updates if update.was_applied]
    if len(applied) < len(updates):
        cause = f"The loss or the gradient was not finite in {len(updates) - len(applied)} update(s){culprits}."
        if not applied:
            raise SkippedUpdate(cause)
        log.warning("%s Those were skipped.", cause)
    totals: dict[str, float] = collections.defaultdict(float)
    for update in applied:
        for name, value in (update.sums | {"grad_norm": update.grad_norm}).items():
            totals[name] += value
    return {name: totals[name] / len(applied) for name in ("loss", "grad_norm")}, totals
