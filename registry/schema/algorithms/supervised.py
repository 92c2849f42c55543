"""Imitation of recorded actions."""

from typing import Self

import attrs

from registry.schema.algorithms.interface import SIMULATOR_SECONDS, AlgorithmConfig, stand_in
from registry.schema.fields import POSITIVE, at_most, operational, setting
from registry.schema.kinds import kind


@kind("supervised")
class Supervised(AlgorithmConfig):
    """Imitation of recorded actions: one optimizer update a step.

    A subclass under `@kind` with an `on_torch` or `on_jax` of its own trains on the same batches with another loss.
    """

    implementation = "trainers.algorithms.supervised.algorithm:Imitation"
    needs = ("act", "imitate")
    on_torch = on_jax = "trainers.algorithms.supervised.objective:models_own_loss"

    augment: bool = setting(True, "Crop, rotate and recolour the training pictures at random.")
    noise_draws: int | None = setting(
        None,
        "For pi0 and pi0.5, the draws of noise and time that share each sample's prefix. None is one.",
        POSITIVE,
        at_most(256),
    )
    mask_padded_steps: bool = setting(False, "Leave the steps past an episode's end out of the loss.")
    mask_padded_dimensions: bool = setting(False, "Leave the dimensions that only pad an action out of the loss.")
    val_samples: int = operational(256, "Held-out frames, spread evenly, on which the policy is evaluated.", POSITIVE)
    val_action_steps: int | None = operational(
        None, "The first steps of each chunk that count in val_action_error. None is all of them.", POSITIVE
    )
    simulator: str | None = operational(None, "Also measure closed-loop success_rate in this simulator.")
    eval_episodes: int = operational(
        100, "Episodes in one evaluation, spread over the tasks.", POSITIVE, at_most(1_000_000)
    )
    parallel_episodes: int | None = operational(
        None, "Simulators on all workers. None is 8 of LIBERO, or 128 built-in ones.", POSITIVE, at_most(100_000)
    )
    max_episode_steps: int | None = operational(
        None, "An episode has failed after so many actions. None is the task's usual limit.", POSITIVE, at_most(100_000)
    )
    simulator_seconds: float = operational(*SIMULATOR_SECONDS)

    @property
    def simulator_names(self) -> tuple[str, ...]:
        return (self.simulator,) if self.simulator else ()

    def tiny(self) -> Self:
        return attrs.evolve(self, eval_episodes=4, simulator=self.simulator and stand_in(self.simulator))
