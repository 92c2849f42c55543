"""Turns a batch as users hold it into the arrays that pi0 and pi0.5 take on a backend.

Masks, token order and the flow-matching targets are worked out here, once. Work whose result nobody reads is left
out on the way: cameras that no sample has, and padding that every prompt has.

Axes: B batch, C cameras, L prompt tokens, S prefix tokens (pictures, then prompt), T action steps, A action width,
U suffix tokens (T, and for pi0 one more, the state), E width of the action expert.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from trainers.core.batch import Array, Arrays, Batch, BatchShape, map_arrays
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.chunking import Clean


class Prefix(NamedTuple):
    """The pictures and the prompt, which are the first tokens of each sample.

    `order` moves each sample's valid tokens to the front. The attention mask is then one length per sample, which
    fused kernels take directly.
    """

    images: Array  # uint8 [B, C, height, width, 3]
    tokens: Array  # int32 [B, L]
    order: Array  # int32 [B, S]
    length: Array  # int32 [B]: valid tokens


class Observation(NamedTuple):
    """Everything that the model sees: the prefix, the state, and the attention mask of the suffix."""

    prefix: Prefix
    state: Array  # float32 [B, A]
    suffix_mask: Array  # bool [B, U, S + U]


class Context(NamedTuple):
    """What a suffix attends to, where its tokens stand, and which keys each of them sees."""

    cache: Iterable[tuple[Array, Array]]  # each layer's keys and values. For a single pass, an iterator will do
    rotation: tuple[Array, Array]  # RoPE's cosines and sines
    mask: Array  # bool [B, U, S + U]


class FlowBatch(NamedTuple):
    """An observation, a point on the path from actions to noise, and the velocity to predict there.

    With K draws for each sample, the fields that depend on the draw have an axis for them after B.
    """

    observation: Observation
    noisy_actions: Array  # float32 [B, T, A]
    time_embedding: Array  # float32 [B, E]
    velocity: Array  # float32 [B, T, A]
    loss_weight: Array  # float32 [B, T, A], with a mean of 1 in each sample
    clean: Clean | tuple[()] = ()

    def by_draw(self, cache: Iterable[Arrays], repeat: Callable[[Array, int], Array]) -> tuple["FlowBatch", Arrays]:
        """The batch and its prefix's `cache` with a row for each draw. `repeat` repeats each row of an array.

        The cache can be read once, and each layer is taken only then.
        """
        if self.velocity.ndim == 3:
            return self, cache
        drawn = (array.reshape(-1, *array.shape[2:]) for array in self[1:4])
        (prefix, state, mask), draws = self.observation, self.velocity.shape[1]
        repeated = functools.partial(map_arrays, lambda array: repeat(array, draws))
        length, state, mask, weight, clean = repeated((prefix.length, state, mask, self.loss_weight, self.clean))
        observation = Observation(prefix._replace(length=length), state, mask)
        return FlowBatch(observation, *drawn, weight, clean), map(repeated, cache)  # type: ignore[call-arg]


def prefix_of(batch: Batch, cameras: Sequence[str], prompt_length: int, architecture: Architecture) -> Prefix:
    prompt_mask = np.asarray(batch["tokenized_prompt_mask"], bool)
    if prompt_mask[:, prompt_length:].any():
        raise ValueError(f"A prompt is longer than the {prompt_length} tokens of the batch's shape.")
    size, side = len(prompt_mask), architecture.image_size

    images = np.empty((size, len(cameras), side, side, 3), np.uint8)
    shown = np.empty((size, len(cameras)), bool)
    for index, camera in enumerate(cameras):
        images[:, index] = batch["image"][camera]
        shown[:, index] = batch.get("image_mask", {}).get(camera, True)

    valid = np.hstack([shown.repeat(architecture.tokens_per_image, axis=1), _fit(prompt_mask, prompt_length)])
    return Prefix(
        images=images,
        tokens=_fit(np.asarray(batch["tokenized_prompt"], np.int32), prompt_length),
        order=np.argsort(~valid, axis=1, kind="stable").astype(np.int32),
        length=valid.sum(axis=1, dtype=np.int32),
    )


def observe(batch: Batch, shape: BatchShape, architecture: Architecture) -> Observation:
    prefix = prefix_of(batch, shape.cameras, shape.prompt_length, architecture)
    return Observation(prefix, np.asarray(batch["state"], np.float32), _suffix_mask(prefix.length, shape, architecture))


def flow_batch(
    batch: Batch, noise: np.ndarray, time: np.ndarray, shape: BatchShape, architecture: Architecture
) -> FlowBatch:
    """Mix the batch's actions with `noise` [B, T, A] at `time` [B]: 0 is the actions, 1 the noise.

    An `action_mask` [B, T, A] in the batch leaves values out of the loss. Every sample still counts the same.
    With a `delay` [B], so many first steps are given as they are, and left out too. Several draws have `noise`
    [B, K, T, A] and `time` [B, K].
    """
    actions, noise, time = (np.asarray(array, np.float32) for array in (batch["actions"], noise, time))
    weight, clean, shared = time[..., None, None], cast(Any, ()), np.s_[:, None] if time.ndim == 2 else np.s_[:]
    counts = np.asarray(batch.get("action_mask", np.ones_like(actions)), np.float32)
    if "delay" in batch:  # one step must be left to learn from
        clean = clean_steps(np.minimum(batch["delay"], counts.any(axis=2).sum(axis=1) - 1), shape, architecture)
        weight, counts = weight * ~clean.steps[shared], counts * ~clean.steps
    return FlowBatch(
        observation=observe(batch, shape, architecture),
        noisy_actions=weight * noise + (1 - weight) * actions[shared],
        time_embedding=embed_time(time, architecture),
        velocity=noise - actions[shared],
        loss_weight=counts / counts.mean(axis=(1, 2), keepdims=True),
        clean=clean,
    )


def clean_steps(delay: np.ndarray, shape: BatchShape, architecture: Architecture) -> Clean:
    steps = np.arange(shape.action_horizon)[:, None] < delay[:, None, None]
    return Clean(steps, embed_time(np.zeros(len(delay)), architecture))


def draw_noise_and_time(rng: np.random.Generator, action_shape: tuple[int, int]) -> tuple[np.ndarray, float]:
    """Draw the noise and the time for one training sample. Times lean towards 1, where predicting is hardest."""
    return rng.standard_normal(action_shape, np.float32), 0.001 + 0.999 * rng.beta(1.5, 1.0)


def balanced_draws(
    rng: np.random.Generator, action_shape: tuple[int, int], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Several draws that balance each other: pairs of opposite noise, and a time from each equally likely range."""
    noise = rng.standard_normal(((count + 1) // 2, *action_shape), np.float32)
    times = ((np.arange(count) + rng.random(count)) / count) ** (2 / 3)
    return np.stack([noise, -noise], axis=1).reshape(-1, *action_shape)[:count], 0.001 + 0.999 * times


def embed_time(time: np.ndarray, architecture: Architecture) -> np.ndarray:
    """Sines and cosines of `time` [N] at periods from 0.004 to 4: float32 [N, E]."""
    assert architecture.expert is not None
    periods = 0.004 * 1000 ** np.linspace(0, 1, architecture.expert.width // 2)
    angles = 2 * np.pi * time.astype(np.float64)[..., None] / periods
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1).astype(np.float32)


def sampler_times(num_steps: int, *, exact: bool = False) -> np.ndarray:
    """The times of the Euler steps from 1 down: `exact` as in LeRobot, or rounded as by openpi's float32 countdown."""
    if exact:
        return (1 - np.arange(num_steps) / num_steps).astype(np.float32)
    return np.cumsum(np.array([1] + [-1 / num_steps] * (num_steps - 1), np.float32), dtype=np.float32)


def rope_frequencies(head_dim: int) -> np.ndarray:
    """Radians per position for each pair of a head's dimensions: float32 [head_dim / 2]."""
    return (10_000 ** (-np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)


def _fit(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array[:, :length], ((0, 0), (0, max(0, length - array.shape[1]))))


def _suffix_mask(length: np.ndarray, shape: BatchShape, architecture: Architecture) -> np.ndarray:
    prefix, suffix = architecture.prefix_length(shape), architecture.suffix_length(shape)
    mask = np.ones((len(length), suffix, prefix + suffix), bool)
    mask[:, :, :prefix] = np.arange(prefix) < length[:, None, None]
    if not architecture.pi05:
        mask[:, 0, prefix + 1 :] = False  # the state token does not see the actions
    return mask
