"""Flow-SDE: a flow policy's sampler with one noisy step, which gives its actions a probability."""

import math
from typing import NamedTuple

import numpy as np

from trainers.core.batch import Array
from trainers.models.pi0.inputs import Observation, sampler_times


class Steps(NamedTuple):
    """The coefficients of the sampler's steps.

    From `x` at the velocity `v`, a step leads to `keep * x - push * v + kick`.
    """

    keep: Array  # float32 [N, B, 1, 1]
    push: Array  # float32 [N, B, 1, 1]
    kick: Array  # float32 [N, B, T, A]


class NoisyStep(NamedTuple):
    """The step that explored. Under a velocity `v`, its noise would have been `(rest + push * v) / deviation`."""

    observation: Observation
    point: Array  # float32 [B, T, A]
    time_embedding: Array  # float32 [B, E]
    rest: Array  # float32 [B, C, D]: only of the numbers that reach the robot
    push: Array  # float32 [B, 1, 1]
    deviation: Array  # float32 [B, 1, 1]


def noisy_coefficients(num_steps: int, noise_level: float) -> np.ndarray:
    """`keep`, `push` and the deviation of each step, were it the noisy one: float32 [3, N]."""
    time, size = sampler_times(num_steps).astype(np.float64), 1 / num_steps
    variance = noise_level**2 * time / np.maximum(1 - time, size)
    pull = variance * size / (2 * time)  # towards the data, which makes up for the noise
    return np.array([1 - pull, size + pull * (1 - time), np.sqrt(variance * size)], np.float32)


def steps_with(noisy: np.ndarray, noise: np.ndarray, num_steps: int, noise_level: float) -> Steps:
    """Euler's steps, but for the one at each sample's index `noisy` [B], which adds its `noise` [B, T, A]."""
    is_noisy = (np.arange(num_steps)[:, None] == noisy)[..., None, None]
    keep, push, deviation = noisy_coefficients(num_steps, noise_level)[:, :, None, None, None]
    steps = np.where(is_noisy, keep, 1), np.where(is_noisy, push, 1 / num_steps), is_noisy * deviation * noise
    return Steps(*(part.astype(np.float32) for part in steps))


def log_density(noise: Array, log_deviation: Array) -> Array:
    """The log-density of a normal value that is `noise` deviations from its mean.

    It takes NumPy's arrays and a backend's alike.
    """
    return -log_deviation - math.log(2 * math.pi) / 2 - noise**2 / 2
