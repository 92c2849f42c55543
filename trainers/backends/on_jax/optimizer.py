"""AdamW and the moving average, in one pass over each array."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from registry.schema import AdamW
from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.sharded import by_shards
from trainers.core.leaves import SliceKey

Parts = Mapping[str, Any]
"""All that is held for one weight, by group. Of a halved one, `params` is the rounded half and `low_bits` the other."""


@jax.jit
def halves(whole: jax.Array) -> dict[str, jax.Array]:
    """Split float32 weights into the nearest bfloat16 and the low 16 bits. See `Blueprint.halved`."""
    bits = whole.view(jnp.int32)
    return {"params": ((bits + 0x8000) >> 16).astype(jnp.int16).view(jnp.bfloat16), "low_bits": bits.astype(jnp.int16)}


@jax.jit
def joined(rounded: jax.Array, low_bits: jax.Array) -> jax.Array:
    return ((rounded.view(jnp.int16).astype(jnp.int32) << 16) + low_bits).view(jnp.float32)


def step(
    blueprint: Blueprint,
    settings: AdamW,
    ema_decay: float | None,
    state: Mapping[SliceKey, Parts],
    count: jax.Array,
    learning_rate: jax.Array,
    scale: jax.Array,
) -> dict[SliceKey, Parts]:
    """Update each slice and clear its gradient sum. A `scale` that is not finite only clears."""
    optimizer = optax.adamw(learning_rate, settings.b1, settings.b2, settings.eps, weight_decay=settings.weight_decay)

    def updated(old: Parts) -> Parts:
        if isinstance(old["params"], list):
            members = [updated({group: pair[member] for group, pair in old.items()}) for member in range(2)]
            return {group: [member[group] for member in members] for group in old}
        weight = joined(old["params"], old["low_bits"]) if "low_bits" in old else old["params"]
        moments = optax.tree.set(optimizer.init(weight), count=count, mu=old["adam_mu"], nu=old["adam_nu"])
        change, moments = optimizer.update(scale * old["gradient"], moments, weight)
        weight = weight + change
        new = halves(weight) if "low_bits" in old else {"params": weight}
        new |= {"adam_mu": optax.tree.get(moments, "mu"), "adam_nu": optax.tree.get(moments, "nu")}
        if ema_decay is not None:
            new["ema"] = optax.incremental_update(weight, old["ema"], 1 - ema_decay)
        new = {group: jnp.where(jnp.isfinite(scale), array, old[group]) for group, array in new.items()}
        # No scale is negative, but plain zeros would be copied in, in a pass of their own.
        return new | {"gradient": jnp.where(scale < 0, old["gradient"], 0)}

    return {key: by_shards(updated(parts), key[0], blueprint) for key, parts in state.items()}


def add_squares(_: Blueprint, total: jax.Array, arrays: Any) -> jax.Array:
    return total + optax.tree.norm(optax.tree.cast(arrays, jnp.float32), squared=True)


@jax.jit
def clipping_scale(squares: jax.Array, max_norm: jax.Array) -> jax.Array:
    """The factor that clips the gradient to `max_norm`. NaN if the norm is not finite."""
    return jnp.where(jnp.isfinite(squares), jnp.minimum(1, max_norm / jnp.sqrt(squares)), jnp.nan)
