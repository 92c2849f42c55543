"""PaliGemma, with which all of the pi0 family starts: a vision tower and a language model."""

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.weights import Slices
from trainers.core.leaves import layers_of, unstacked
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import Prefix
from trainers.models.pi0.on_jax.gemma import LanguageModel
from trainers.models.pi0.on_jax.layers import KeyValue
from trainers.models.pi0.on_jax.siglip import SigLIP


class PaliGemma(nnx.Module):
    """Encodes pictures and a prompt as the language model's keys and values."""

    def __init__(self, slices: Slices, blueprint: Blueprint[Architecture]) -> None:
        weights, blocks = unstacked(slices), layers_of(slices, "PaliGemma/img/Transformer/encoderblock")
        self.dtype = jnp.dtype(blueprint.dtype)
        self.vision = SigLIP(weights / "PaliGemma/img", blocks, blueprint)
        self.language = LanguageModel(weights / "PaliGemma/llm", layers_of(slices, "PaliGemma/llm/layers"), blueprint)

    def encode(self, prefix: Prefix, positions: jax.Array | None = None) -> list[KeyValue]:
        """The keys and values of the pictures and the prompt. Without `positions`, only valid tokens count."""
        tokens = self.language.embed(prefix.tokens)
        size, cameras, *picture = prefix.images.shape
        if cameras:
            seen = self.vision(prefix.images.reshape(-1, *picture))
            tokens = jnp.concatenate([seen.reshape(size, -1, seen.shape[-1]), tokens], axis=1)
        valid_first = jax.vmap(lambda row, order: row.at[order].get(unique_indices=True))(tokens, prefix.order)
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        return self.language(valid_first, positions, prefix.length)
