"""The arithmetic of real-time chunking, on NumPy's arrays and a backend's alike. `inputs` names the axes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainers.core.batch import Array


class Guide(NamedTuple):
    """The actions that a new chunk should agree with, and how much each step counts."""

    actions: Array  # float32 [B, T, A]
    weights: Array  # float32 [B, T, 1]

    def steered(
        self, x: Array, velocity: Array, pull_back: Callable[[Array], Array] | None, time: Array, gain: Array
    ) -> Array:
        """The velocity that leads from `x` towards the guide. `pull_back` multiplies by the velocity's Jacobian."""
        error = self.weights * (self.actions - (x - time * velocity))
        return velocity - gain * (error - time * pull_back(error) if pull_back else error)


class Clean(NamedTuple):
    """The first steps of a chunk that are given without noise, for a model that is trained with prefixes."""

    steps: Array  # bool [B, T, 1]
    time_embedding: Array  # float32 [B, E]: of the time 0

    def mixed(self, clean: Array, noisy: Array) -> Array:
        return clean * self.steps + noisy * ~self.steps

    def timing(self, at_zero: Sequence[Array], timing: Sequence[Array]) -> list[Array]:
        """A model's `timing` for each step [B, T, width]."""
        return [self.mixed(zero[:, None], own[:, None]) for zero, own in zip(at_zero, timing, strict=True)]


def by_step(values: Array) -> Array:
    """Give an axis of steps to a part of `timing` that holds for all of them."""
    return values[:, None] if values.ndim == 2 else values
