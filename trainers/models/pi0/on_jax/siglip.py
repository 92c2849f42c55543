"""The SigLIP vision tower."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.layers import Attention, Dense, LayerNorm, side_by_side
from trainers.backends.on_jax.stack import costly, stack
from trainers.backends.on_jax.weights import Weights
from trainers.models.pi0.architecture import Architecture


class EncoderBlock(nnx.Module):
    """One transformer block of SigLIP."""

    def __init__(self, weights: Weights, blueprint: Blueprint[Architecture]) -> None:
        heads = weights / "MultiHeadDotProductAttention_0"
        self.attention_norm = LayerNorm(weights / "LayerNorm_0")
        inputs = [heads / name for name in ("query", "key", "value")]
        if blueprint.options.served:  # the weights stay as they are, so one product can stand for three
            inputs = [side_by_side(inputs, -2)]
        self.inputs = nnx.List(map(Dense, inputs))
        self.attention = Attention(blueprint)
        self.output = Dense(heads / "out", axes=2)
        self.mlp_norm = LayerNorm(weights / "LayerNorm_1")
        self.up = Dense(weights / "MlpBlock_0/Dense_0")
        self.down = Dense(weights / "MlpBlock_0/Dense_1")

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.attention_norm(x)
        heads = [costly(project(y)) for project in self.inputs]
        x = costly(x + self.output(self.attention(*(heads if len(heads) == 3 else jnp.split(heads[0], 3, axis=-2)))))
        return x + self.down(jax.nn.gelu(costly(self.up(self.mlp_norm(x))), approximate=True))


class SigLIP(nnx.Module):
    """Turns pictures into tokens of the language model's width."""

    def __init__(self, weights: Weights, layers: Sequence[Weights], blueprint: Blueprint[Architecture]) -> None:
        self.size = blueprint.architecture.vision
        self.dtype = jnp.dtype(blueprint.dtype)
        self.patch_embedding = Dense(weights / "embedding", axes=3)
        self.position_embedding = weights["pos_embedding"]
        self.blocks = stack((EncoderBlock(layer, blueprint) for layer in layers), blueprint)
        self.norm = LayerNorm(weights / "Transformer/encoder_norm")
        self.head = Dense(weights / "head")

    def __call__(self, images: jax.Array) -> jax.Array:
        """Encode uint8 pictures [N, height, width, 3] as tokens [N, patches, language width]."""
        patch, across = self.size.patch, images.shape[1] // self.size.patch
        patches = images.reshape(-1, across, patch, across, patch, 3).swapaxes(2, 3)
        pixels = patches.reshape(-1, across * across, patch, patch, 3).astype(jnp.float32) / 255 * 2 - 1
        x = (self.patch_embedding(pixels) + self.position_embedding.read()).astype(self.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
