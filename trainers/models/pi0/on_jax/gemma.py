"""The two Gemma transformers.

The prefix never attends to the suffix. So the language model runs first and leaves each layer's keys and values, and
the action expert reads them: in training and in sampling alike.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from registry.schema.models.sizes import GemmaSize
from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.device import has_hopper_kernels
from trainers.backends.on_jax.layers import Attention, Dense, side_by_side
from trainers.backends.on_jax.stack import Stage, costly, stack
from trainers.backends.on_jax.weights import Weights
from trainers.models.pi0.architecture import FUSED_EXPERT, MOST_FUSED_ROWS, Architecture
from trainers.models.pi0.inputs import Context, Observation, rope_frequencies
from trainers.models.pi0.on_jax.layers import Einsum, KeyValue, RMSNorm, Rotation, Transform
from trainers.models.pi0.projections import gemma_projections, modulators


def rotation_at(positions: jax.Array, head_dim: int) -> Rotation:
    """RoPE's cosines and sines for `positions` [B or 1, S]: float32 [B or 1, S, 1, head_dim / 2]."""
    angles = positions[:, :, None, None] * rope_frequencies(head_dim)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class GemmaLayer(nnx.Module):
    """One Gemma layer: attention and a gated MLP."""

    def __init__(self, weights: Weights, size: GemmaSize, suffix: str, blueprint: Blueprint[Architecture]) -> None:
        projections = gemma_projections(size, suffix)
        self.attention_norm = RMSNorm(weights / f"pre_attention_norm{suffix}")
        self.query = Einsum(weights, projections.query)
        self.key_value = Einsum(weights, projections.key_value)
        self.attention = Attention(blueprint)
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
        modulations: Sequence[jax.Array | None] = (None, None),
    ) -> tuple[jax.Array, KeyValue]:
        """The next `x` [B, S, width], and this layer's own keys and values."""
        y, gate = self.attention_norm(x, modulations[0])
        own = key, value = self._key_and_value(y, rotation)
        if prefix is not None:
            key, value = jnp.concatenate([prefix[0], key], axis=1), jnp.concatenate([prefix[1], value], axis=1)
        heads = self.attention(costly(rotate(self.query(y), rotation)), key, value, length=length, mask=mask)
        kept = (lambda own: own) if prefix is None else costly  # a suffix is small, and a gate's gradient reads these
        x = costly(x + gate * kept(self.output(kept(heads))))

        y, gate = self.mlp_norm(x, modulations[1])
        opening, content = costly(self.gate_up(y, 0)), costly(self.gate_up(y, 1))
        return x + gate * kept(self.down(jax.nn.gelu(opening, approximate=True) * content)), own

    def keys_only(self, x: jax.Array, rotation: Rotation) -> KeyValue:
        return self._key_and_value(self.attention_norm(x, None)[0], rotation)

    def _key_and_value(self, y: jax.Array, rotation: Rotation) -> KeyValue:
        key, value = jnp.unstack(self.key_value(y), axis=2)
        return costly(rotate(key, rotation)), costly(value)


class LanguageModel(nnx.Module):
    """PaliGemma's Gemma, which turns the prefix into each layer's keys and values."""

    def __init__(self, weights: Weights, layers: Sequence[Weights], blueprint: Blueprint[Architecture]) -> None:
        self.size = blueprint.architecture.language
        self.dtype = jnp.dtype(blueprint.dtype)
        self.embedding = weights["embedder/input_embedding"]
        self.layers = stack((GemmaLayer(layer, self.size, "", blueprint) for layer in layers), blueprint)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return (self.embedding.read()[tokens].astype(jnp.float32) * self.size.width**0.5).astype(self.dtype)

    def __call__(self, x: jax.Array, positions: jax.Array, length: jax.Array) -> list[KeyValue]:
        """Every layer's keys and values, [B, S, K, H] each, for tokens of which the first `length` are valid."""
        rotation, cache = rotation_at(positions, self.size.head_dim), []
        *early, last = self.layers
        for layer in early:
            x, key_value = layer(x, rotation, length=length)
            cache.append(key_value)
        return [*cache, last(x, rotation, method="keys_only")]  # nobody reads its output


def read_on(
    layers: Iterable[Stage], x: jax.Array, context: Context, modulations: Sequence[jax.Array] = ()
) -> tuple[jax.Array, list[KeyValue]]:
    """Transform a suffix `x` [B, U, width] that attends to the cache. Also gives its own keys and values."""
    (cache, rotation, mask), own = context, []
    for index, (layer, prefix) in enumerate(zip(layers, cache, strict=True)):
        pair = tuple(modulations[2 * index : 2 * index + 2]) or (None, None)
        x, key_value = layer(x, rotation, mask=mask, prefix=prefix, modulations=pair)
        own.append(key_value)
    return x, own


class ActionExpert(nnx.Module):
    """The smaller Gemma, which reads the prefix's keys and values and transforms the action tokens."""

    def __init__(self, weights: Weights, layers: Sequence[Weights], blueprint: Blueprint[Architecture]) -> None:
        assert blueprint.architecture.expert is not None
        self.size = blueprint.architecture.expert
        self.layers = stack((GemmaLayer(layer, self.size, "_1", blueprint) for layer in layers), blueprint)
        self.norm = RMSNorm(weights / "final_norm_1")
        dense = modulators(weights, layers) if blueprint.architecture.pi05 else []
        if dense and blueprint.options.served:
            dense = [side_by_side(dense, -1)]
        self.modulators = nnx.List(map(Dense, dense))
        self.is_fused = self.size == FUSED_EXPERT and blueprint.mesh is None and has_hopper_kernels(blueprint)

    def transform_for(self, observation: Observation, cache: list[KeyValue], *, differentiable: bool) -> Transform:
        """The expert for one observation. All Euler steps share it."""
        mask = observation.suffix_mask
        positions = observation.prefix.length[:, None] + jnp.arange(mask.shape[1])
        context = Context(cache, rotation_at(positions, self.size.head_dim), mask)
        if self.is_fused and not differentiable and positions.size <= MOST_FUSED_ROWS:
            from trainers.models.pi0.on_jax.fused.expert import transform_for

            return transform_for(self, context)

        def transform(x: jax.Array, modulations: Sequence[jax.Array]) -> jax.Array:
            if len(modulations) == 1:
                modulations = jnp.split(modulations[0], 2 * self.size.depth + 1, axis=-1)
            x, _ = read_on(self.layers, x, context, modulations)
            return self.norm(x, modulations[-1] if modulations else None)[0]

        return transform
