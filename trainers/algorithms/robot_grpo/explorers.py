"""How each kind of policy tries actions out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from registry.schema import RobotGRPO
from trainers.algorithms.robot_grpo.backend import Decisions, ExploringNetwork
from trainers.models.openvla.model import Choices, OpenVLAModel, actions_of
from trainers.models.pi0 import flow, inputs
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import Batch, BatchShape


class Attempts(NamedTuple):
    actions: np.ndarray  # normalised [B, T, A]
    decisions: Decisions
    log_probs: np.ndarray  # float32 [B, C, D]


Explorer = Callable[[Batch, Sequence[np.random.Generator]], Attempts]
"""Each row has a generator of its own."""


@attrs.frozen
class FlowExplorer:
    """`width` is that of the robot's actions."""

    network: ExploringNetwork
    architecture: Architecture
    shape: BatchShape
    settings: RobotGRPO
    width: int

    def __call__(self, batch: Batch, generators: Sequence[np.random.Generator]) -> Attempts:
        count, level, size = self.settings.flow_steps, self.settings.noise_level, self.architecture.action_dim
        noisy = np.array([rng.integers(count) for rng in generators])
        start, noise = np.stack(
            [rng.standard_normal((2, self.shape.action_horizon, size), np.float32) for rng in generators], axis=1
        )
        observation = inputs.observe(batch, self.shape, self.architecture)
        times = inputs.embed_time(inputs.sampler_times(count), self.architecture)
        path = self.network.trace(observation, start, times, flow.steps_with(noisy, noise, count, level))

        rows, used = np.arange(len(noisy)), np.s_[:, : self.settings.actions_per_call, : self.width]
        keep, push, deviation = flow.noisy_coefficients(count, level)[:, noisy, None, None]
        point, following = path[noisy, rows], path[noisy + 1, rows]
        step = flow.NoisyStep(observation, point, times[noisy], (following - keep * point)[used], push, deviation)
        return Attempts(path[-1], step, flow.log_density(noise[used], np.log(deviation)))


@attrs.frozen
class TokenExplorer:
    model: OpenVLAModel
    shape: BatchShape
    settings: RobotGRPO

    def __call__(self, batch: Batch, generators: Sequence[np.random.Generator]) -> Attempts:
        size, used = self.model.blueprint.model, np.s_[:, : self.settings.actions_per_call]
        noise = np.stack([rng.standard_normal((size.action_horizon, size.action_dim)) for rng in generators])
        (scene, chosen), log_probs = self.model.choose(batch, noise, self.shape)
        return Attempts(actions_of(chosen), Choices(scene, chosen[used]), log_probs[used])
