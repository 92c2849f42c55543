"""Gemma's projections and its norm, and the types that its layers pass on."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backends.on_jax import norms
from trainers.backends.on_jax.weights import Weights
from trainers.models.pi0.architecture import EPSILON
from trainers.models.pi0.chunking import by_step
from trainers.models.pi0.projections import Projection

KeyValue = tuple[jax.Array, jax.Array]
Rotation = tuple[jax.Array, jax.Array]
Transform = Callable[[jax.Array, Sequence[jax.Array]], jax.Array]
"""Transforms a suffix [B, U, width], given the modulation of each norm or all of those side by side."""


class Einsum(nnx.Module):
    """One of Gemma's projections, with its LoRA adapter if the weights hold one."""

    def __init__(self, weights: Weights, projection: Projection) -> None:
        self.projection = nnx.static(projection)
        self.weight = weights[projection.weight]
        self.lora_a = weights.get(projection.lora_a)
        self.lora_b = weights.get(projection.lora_b)

    def __call__(self, x: jax.Array, member: int | None = None) -> jax.Array:
        projection = self.projection
        if projection.axes:
            y = self.weight.applied_to(x, projection.axes, member)
        else:
            y = jnp.einsum(projection.equation, x, self.weight.like(x, member))
        if self.lora_a is None or self.lora_b is None:
            return y
        low_rank = projection.lora_scale * jnp.einsum(projection.down, x, self.lora_a.like(x, member))
        return y + jnp.einsum(projection.up, low_rank, self.lora_b.like(x, member))


class RMSNorm(nnx.Module):
    """Gemma's norm. In pi0.5's expert, a modulation [B or 1, 3 * width] has its scale and shift, and a gate."""

    def __init__(self, weights: Weights) -> None:
        self.scale = weights.get("scale")

    def __call__(self, x: jax.Array, modulation: jax.Array | None) -> tuple[jax.Array, jax.Array | float]:
        wide = x.astype(jnp.float32)
        if self.scale is not None and norms.are_wanted():
            return norms.rms_norm(x, 1 + self.scale.like(wide), EPSILON), 1.0
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + EPSILON)
        if self.scale is not None:
            return (normed * (1 + self.scale.like(wide))).astype(x.dtype), 1.0
        assert modulation is not None
        scale, shift, gate = jnp.split(by_step(modulation), 3, axis=-1)
        return (normed * (1 + scale.astype(jnp.float32)) + shift).astype(x.dtype), gate
