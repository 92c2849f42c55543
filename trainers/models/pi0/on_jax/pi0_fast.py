"""pi0-FAST. `trainers.models.pi0.fast_inputs` explains its two passes."""

import jax
import jax.numpy as jnp
import optax

from robots.tokenizers import EOS
from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.weights import Slices
from trainers.core.leaves import unstacked
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.fast_inputs import Decoding, TokenBatch
from trainers.models.pi0.inputs import Context
from trainers.models.pi0.on_jax.gemma import read_on, rotation_at
from trainers.models.pi0.on_jax.layers import KeyValue, RMSNorm
from trainers.models.pi0.on_jax.paligemma import PaliGemma

_Progress = tuple[jax.Array, jax.Array, jax.Array, list[KeyValue]]


class Pi0Fast(PaliGemma):
    """pi0-FAST: PaliGemma alone, which predicts action tokens one after another."""

    def __init__(self, slices: Slices, blueprint: Blueprint[Architecture]) -> None:
        super().__init__(slices, blueprint)
        self.norm = RMSNorm(unstacked(slices) / "PaliGemma/llm/final_norm")

    def predict(
        self, tokens: jax.Array, cache: list[KeyValue], positions: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, list[KeyValue]]:
        """The logits [B, U, vocabulary] of what follows each of `tokens`, and their keys and values."""
        language = self.language
        context = Context(cache, rotation_at(positions, language.size.head_dim), mask)
        x, own = read_on(language.layers, language.embed(tokens), context)
        head = language.embedding.like(x)
        return jnp.einsum("bud,vd->buv", self.norm(x, None)[0], head, preferred_element_type=jnp.float32), own

    def loss(self, batch: TokenBatch) -> jax.Array:
        cache = self.encode(batch.prefix, positions=batch.prefix.order)
        logits, _ = self.predict(batch.tokens, cache, batch.positions, batch.mask)
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jnp.sum(batch.loss_weight * surprise, axis=1, keepdims=True)

    def generate(self, plan: Decoding) -> jax.Array:
        start, steps = plan.prefix.order.shape[1], plan.positions.shape[1]
        room = ((0, 0), (0, steps), (0, 0), (0, 0))
        cache = jax.tree.map(lambda array: jnp.pad(array, room), self.encode(plan.prefix))

        def goes_on(progress: _Progress) -> jax.Array:
            step, _, written, _ = progress
            return (step < steps) & ~(written == EOS).any(axis=1).all()

        def write(progress: _Progress) -> _Progress:
            step, token, written, cache = progress
            logits, own = self.predict(token[:, None], cache, plan.positions[:, step, None], plan.mask[:, step, None])
            token = logits[:, 0].argmax(axis=-1).astype(token.dtype)
            cache = jax.tree.map(lambda array, new: array.at[:, start + step].set(new[:, 0]), cache, own)
            return step + 1, token, written.at[:, step].set(token), cache

        return jax.lax.while_loop(goes_on, write, (jnp.int32(0), plan.first, jnp.zeros_like(plan.positions), cache))[2]
