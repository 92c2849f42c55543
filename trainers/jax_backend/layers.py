"""The small modules that both transformers are made of. Weights are cast to their input's type where they are used."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.jax_backend.sharded import gathered
from trainers.leaves import Scope
from trainers.pi0.projections import Projection

Weights = Scope[nnx.Variable]


class Frozen(nnx.Variable):
    """A weight that gets no gradient."""


def _used_on(x: jax.Array, weight: nnx.Variable) -> jax.Array:
    """Cast first, so that a sharded weight travels in the narrow type."""
    return gathered(weight[...].astype(x.dtype))


class Dense(nnx.Module):
    """`x @ kernel + bias` over the last `axes` axes of `x`."""

    def __init__(self, weights: Weights, axes: int = 1) -> None:
        self.kernel = weights["kernel"]
        self.bias = weights["bias"]
        self.axes = axes

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, _used_on(x, self.kernel), self.axes) + _used_on(x, self.bias)


class Einsum(nnx.Module):
    """One of Gemma's projections, with its LoRA adapter if the weights hold one."""

    def __init__(self, weights: Weights, projection: Projection) -> None:
        self.projection = nnx.static(projection)
        self.weight = weights[projection.weight]
        self.lora_a = weights.get(projection.lora_a)
        self.lora_b = weights.get(projection.lora_b)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.einsum(self.projection.equation, x, _used_on(x, self.weight))
        if self.lora_a is None or self.lora_b is None:
            return y
        low_rank = jnp.einsum(self.projection.down, x, _used_on(x, self.lora_a))
        return y + self.projection.lora_scale * jnp.einsum(self.projection.up, low_rank, _used_on(x, self.lora_b))


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.scale = weights["scale"]
        self.bias = weights["bias"]

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = (wide - wide.mean(axis=-1, keepdims=True)) * jax.lax.rsqrt(wide.var(axis=-1, keepdims=True) + 1e-6)
        return (normed * gathered(self.scale[...]) + gathered(self.bias[...])).astype(x.dtype)


class RMSNorm(nnx.Module):
    """Gemma's norm. In pi0.5's expert a condition sets its scale and shift, and a gate on the branch that follows."""

    def __init__(self, weights: Weights) -> None:
        self.scale = weights.get("scale")
        self.modulation = Dense(weights / "Dense_0") if self.scale is None else None

    def __call__(self, x: jax.Array, condition: jax.Array | None) -> tuple[jax.Array, jax.Array | float]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
        if self.scale is not None:
            return (normed * (1 + _used_on(wide, self.scale))).astype(x.dtype), 1.0
        assert self.modulation is not None
        assert condition is not None
        scale, shift, gate = jnp.split(self.modulation(condition.astype(x.dtype))[:, None], 3, axis=-1)
        return (normed * (1 + scale.astype(jnp.float32)) + shift).astype(x.dtype), gate


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    length: jax.Array | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Attention of queries [B, T, N, H] over keys and values [B, S, K, H].

    Args:
        length: int32 [B]. Only so many leading keys are seen.
        mask: bool [B, T, S], for the few queries that need more than a length. No fused kernel is used with it.
    """
    fused = mask is None and _has_fused_attention(query.shape[-1], query.dtype)
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=None if mask is None else mask[:, None],
        key_value_seq_lengths=length,
        implementation="cudnn" if fused else "xla",
    )


@functools.cache
def _has_fused_attention(head_dim: int, dtype: jnp.dtype) -> bool:
    """Whether cuDNN has a kernel on this card: heads of 256, for one, need Hopper."""
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16:
        return False
    probe = jax.ShapeDtypeStruct((1, 128, 1, head_dim), dtype)
    try:
        jax.eval_shape(jax.grad(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn").sum()), probe)
    except (NotImplementedError, RuntimeError):
        return False
    return True
