"""The expert's layers, in nine kernels each. They have no derivative."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from trainers.backends.on_jax.few_rows import gated, split_product
from trainers.backends.on_jax.kernels import Ref, kernel, padded
from trainers.models.pi0.architecture import EPSILON
from trainers.models.pi0.chunking import by_step
from trainers.models.pi0.inputs import Context
from trainers.models.pi0.on_jax.fused.attention import attend, bias_for, in_ranges
from trainers.models.pi0.on_jax.layers import KeyValue, Rotation, Transform

_HEAD_SPLITS, _SPLITS = 2, 8  # of the product that gives the heads, and of a narrowing one


class Layer(NamedTuple):
    """A layer's matrices, each with its input first, and its prefix's keys and values."""

    query_key_value: Sequence[jax.Array]
    output: jax.Array
    gate_up: Sequence[jax.Array]
    down: jax.Array
    prefix: Sequence[jax.Array]

    @classmethod
    def of(cls, plain: Any, prefix: KeyValue) -> "Layer":
        like = prefix[0]
        inputs = (jnp.moveaxis(own.weight.like(like), -2, 0) for own in (plain.query, plain.key_value))
        return cls(
            [own.reshape(len(own), -1) for own in inputs],
            jax.lax.collapse(plain.output.weight.like(like), 0, 2),
            [plain.gate_up.weight.like(like, member) for member in range(2)],
            plain.down.weight.like(like),
            [in_ranges(own) for own in prefix],
        )


def transform_for(expert: Any, context: Context) -> Transform:
    """What `ActionExpert.transform_for` gives. All that the Euler steps share is laid out here, before their loop."""
    plain, heads = [stage.layer for stage in expert.layers], expert.size.num_heads
    layers, bias = list(map(Layer.of, plain, context.cache)), bias_for(context.mask, heads)
    norms = [*(norm for own in plain for norm in (own.attention_norm, own.mlp_norm)), expert.norm]
    scales = [norm.scale.read() for norm in norms if norm.scale is not None]
    # pi0's norms are not modulated: they shift nothing, and their gates are open.
    constant = jnp.array([[own, jnp.zeros_like(own), jnp.ones_like(own)] for own in scales]).reshape(1, -1)
    turning = _turning(context.rotation, heads)

    def transform(x: jax.Array, modulations: Sequence[jax.Array]) -> jax.Array:
        table, length = by_step(jnp.concatenate(modulations or [constant], axis=-1)), x.shape[1]
        y, _ = norms[0](x, table[..., : 3 * x.shape[2]])
        x, y, table = padded(x, 1), padded(y, 1), table.reshape(*table.shape[:2], len(norms), 3, -1)
        for index, layer in enumerate(layers):
            x, y = _layer(x, y, layer, turning, bias, table, jnp.array([2 * index]), jnp.array([2 * index + 1]))
        return y[:, :length]

    return transform


def _turning(rotation: Rotation, heads: int) -> Rotation:
    """RoPE for all of a row's heads [B, N + 2, U, 2, H / 2]: the factors of each half, and of the other half."""
    cos, sin = (padded(own, 1)[:, None] for own in rotation)
    turns = jnp.arange(heads + 2).reshape(-1, 1, 1, 1) <= heads  # all but the value
    return jnp.where(turns, cos, 1), jnp.where(turns, jnp.concatenate([-sin, sin], axis=-2), 0)


@jax.jit
def _layer(
    x: jax.Array, y: jax.Array, layer: Layer, turning: Rotation, bias: jax.Array, table: jax.Array, *norms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From a layer's input `x` [B, U, width] and its norm `y`, the next layer's."""
    (size, length, _), (same, other) = x.shape, turning

    def by_row(array: jax.Array) -> jax.Array:
        return array.reshape(size * length, -1)

    def added(x: jax.Array, parts: jax.Array, norm: jax.Array) -> tuple[jax.Array, jax.Array]:
        add_and_norm = kernel(_add_and_norm, [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2, sample=size, token=length)
        return add_and_norm(x, parts.reshape(-1, *x.shape), table, norm)

    parts = split_product(by_row(y), layer.query_key_value, _HEAD_SPLITS).astype(jnp.float32)
    own = functools.reduce(jnp.add, parts).reshape(size, length, same.shape[1], 2, -1).swapaxes(1, 2)
    own = jax.lax.collapse(own * same + own[..., ::-1, :] * other, 3).astype(x.dtype)
    x, y = added(x, split_product(by_row(attend(own, layer.prefix, bias)), [layer.output], _SPLITS), norms[0])
    return added(x, split_product(gated(by_row(y), *layer.gate_up), [layer.down], _SPLITS), norms[1])


def _add_and_norm(
    x: Ref, parts: Ref, table: Ref, norm: Ref, total: Ref, normed: Ref, *, sample: Any, token: Any
) -> None:
    """Add a branch, with the gate of the `norm` before it, and apply the next norm.

    The `table` [B or 1, U or 1, norms, 3, width] has each norm's scale, shift and gate.
    """
    own, before = table.at[jnp.minimum(sample, table.shape[0] - 1), jnp.minimum(token, table.shape[1] - 1)], norm[0]
    scale, shift, gate = (own[at].astype(jnp.float32) for at in ((before + 1, 0), (before + 1, 1), (before, 2)))
    branch = sum(parts[part, sample, token].astype(jnp.float32) for part in range(parts.shape[0]))
    row = x[sample, token].astype(jnp.float32) + gate * branch
    total[sample, token] = row.astype(x.dtype)
    factor = jax.lax.rsqrt(jnp.sum(row * row) / row.size + EPSILON)
    normed[sample, token] = (row * factor * (1 + scale) + shift).astype(x.dtype)
