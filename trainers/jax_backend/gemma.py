"""The two Gemma transformers.

The prefix never attends to the suffix. So the language model runs first and leaves each layer's keys and values, and
the action expert reads them: in training and in sampling alike.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from registry.schema.sizes import GemmaSize
from trainers.backend import Blueprint
from trainers.jax_backend.layers import Einsum, RMSNorm, Weights, attention
from trainers.jax_backend.stack import Stack
from trainers.pi0.inputs import rope_frequencies
from trainers.pi0.projections import gemma_projections

KeyValue = tuple[jax.Array, jax.Array]
Rotation = tuple[jax.Array, jax.Array]


def rotation_at(positions: jax.Array, head_dim: int) -> Rotation:
    """RoPE's cosines and sines for `positions` [B or 1, S]: float32 [B or 1, S, 1, head_dim / 2]."""
    angles = positions[:, :, None, None] * rope_frequencies(head_dim)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class GemmaLayer(nnx.Module):
    def __init__(self, weights: Weights, size: GemmaSize, suffix: str) -> None:
        projections = gemma_projections(size, suffix)
        self.attention_norm = RMSNorm(weights / f"pre_attention_norm{suffix}")
        self.query = Einsum(weights, projections.query)
        self.key_value = Einsum(weights, projections.key_value)
        self.output = Einsum(weights, projections.output)
        self.mlp_norm = RMSNorm(weights / f"pre_ffw_norm{suffix}")
        self.gate_up = Einsum(weights, projections.gate_up)
        self.down = Einsum(weights, projections.down)

    def __call__(
        self,
        x: jax.Array,
        rotation: Rotation,
        *,
        length: jax.Array | None = None,
        mask: jax.Array | None = None,
        prefix: KeyValue | None = None,
        condition: jax.Array | None = None,
    ) -> tuple[jax.Array, KeyValue]:
        """The next `x` [B, S, width], and this layer's own keys and values."""
        y, gate = self.attention_norm(x, condition)
        key, value = jnp.unstack(self.key_value(y), axis=2)
        own = key, value = rotate(key, rotation), value
        if prefix is not None:
            key, value = jnp.concatenate([prefix[0], key], axis=1), jnp.concatenate([prefix[1], value], axis=1)
        x = x + gate * self.output(attention(rotate(self.query(y), rotation), key, value, length=length, mask=mask))

        y, gate = self.mlp_norm(x, condition)
        opening, content = jnp.unstack(self.gate_up(y), axis=2)
        return x + gate * self.down(jax.nn.gelu(opening, approximate=True) * content), own


class LanguageModel(nnx.Module):
    def __init__(self, weights: Weights, blueprint: Blueprint) -> None:
        self.size = blueprint.architecture.language
        self.dtype = jnp.dtype(blueprint.dtype)
        self.embedding = weights["embedder/input_embedding"]
        self.layers = Stack(GemmaLayer(weights / "layers", self.size, ""), recompute=blueprint.recompute)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return (self.embedding[...][tokens].astype(jnp.float32) * self.size.width**0.5).astype(self.dtype)

    def __call__(self, x: jax.Array, positions: jax.Array, length: jax.Array) -> KeyValue:
        """Every layer's keys and values, [depth, B, S, K, H] each, for tokens of which the first `length` are valid."""
        rotation, last = rotation_at(positions, self.size.head_dim), self.size.depth - 1
        x, early = self.layers.scan(lambda layer, x, _: layer(x, rotation, length=length), x, range(last))
        # Nobody reads the last layer's output. Dropping it lets the compiler remove all but the keys and values.
        _, final = self.layers.scan(
            lambda layer, *_: (None, layer(x, rotation, length=length)[1]), None, range(last, last + 1)
        )
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), early, final)


def read_on(
    layers: Stack[GemmaLayer],
    size: GemmaSize,
    x: jax.Array,
    cache: KeyValue,
    positions: jax.Array,
    mask: jax.Array,
    condition: jax.Array | None = None,
) -> tuple[jax.Array, KeyValue]:
    """Transform a suffix `x` [B, U, width] that attends to the cache. Also gives its own keys and values."""
    rotation = rotation_at(positions, size.head_dim)

    def step(layer: GemmaLayer, x: jax.Array, prefix: KeyValue) -> tuple[jax.Array, KeyValue]:
        return layer(x, rotation, mask=mask, prefix=prefix, condition=condition)

    return layers.scan(step, x, range(size.depth), cache)


class ActionExpert(nnx.Module):
    def __init__(self, weights: Weights, blueprint: Blueprint) -> None:
        assert blueprint.architecture.expert is not None
        self.size = blueprint.architecture.expert
        self.layers = Stack(GemmaLayer(weights / "layers", self.size, "_1"), recompute=blueprint.recompute)
        self.norm = RMSNorm(weights / "final_norm_1")

    def __call__(
        self, x: jax.Array, cache: KeyValue, start: jax.Array, mask: jax.Array, condition: jax.Array | None
    ) -> jax.Array:
        """Transform the suffix `x` [B, U, width], whose positions count from `start` [B]."""
        x, _ = read_on(self.layers, self.size, x, cache, start[:, None] + jnp.arange(x.shape[1]), mask, condition)
        return self.norm(x, condition)[0]
