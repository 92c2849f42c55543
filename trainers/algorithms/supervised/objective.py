"""Imitation's objective, which is the same in both frameworks."""

from typing import Any

from trainers.core.batch import Array, Arrays


def models_own_loss(module: Any, batch: Arrays, settings: object) -> tuple[Array, dict[str, Array]]:
    return row_means(module.loss(batch)), {}


def row_means(losses: Array) -> Array:
    """The mean loss of each row, as a model's `loss` may have several values for each."""
    return losses.reshape(len(losses), -1).mean(1)
