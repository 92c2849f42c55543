"""What all of the pi0 family starts with: a vision tower and a language model."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backend import Blueprint
from trainers.jax_backend.gemma import KeyValue, LanguageModel
from trainers.jax_backend.siglip import SigLIP
from trainers.leaves import Scope
from trainers.pi0.inputs import Prefix


class PaliGemma(nnx.Module):
    def __init__(self, variables: Mapping[str, nnx.Variable], blueprint: Blueprint) -> None:
        self.dtype = jnp.dtype(blueprint.dtype)
        self.vision = SigLIP(Scope(variables) / "PaliGemma/img", blueprint)
        self.language = LanguageModel(Scope(variables) / "PaliGemma/llm", blueprint)

    def encode(self, prefix: Prefix, positions: jax.Array | None = None) -> KeyValue:
        """The keys and values of the pictures and the prompt. Without `positions`, only valid tokens count."""
        tokens = self.language.embed(prefix.tokens)
        size, cameras, *picture = prefix.images.shape
        if cameras:
            seen = self.vision(prefix.images.reshape(-1, *picture))
            tokens = jnp.concatenate([seen.reshape(size, -1, seen.shape[-1]), tokens], axis=1)
        valid_first = jax.vmap(lambda row, order: row.at[order].get(unique_indices=True))(tokens, prefix.order)
        positions = jnp.arange(tokens.shape[1])[None] if positions is None else positions
        return self.language(valid_first, positions, prefix.length)
