"""The suffix's attention.

A sample's `own` heads are [N + 2, U, H]: the rotated queries, the rotated keys and the values. The heads share their
keys, and so count as more queries. Each block takes some of those and one range of keys, and a second kernel merges the
ranges. The suffix's ranges end with its keys, and the rows before those are hidden.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from trainers.backends.on_jax import kernels
from trainers.backends.on_jax.kernels import GRAIN, ROWS, Ref, fetch, kernel, nth, padded, store

_SPAN = 64  # keys in a range
_COLUMNS = 128  # of the values, in a block


def in_ranges(prefix: jax.Array) -> jax.Array:
    """A prefix's keys or values [B, S, 1, H] as `attend` takes them."""
    return padded(prefix[:, :, 0], 1, _SPAN)


def bias_for(mask: jax.Array, heads: int) -> jax.Array:
    """A `mask` [B, U, S + U] as `attend` takes it: what is added to each query's score of each key in the ranges."""
    prefix, own = jnp.split(padded(mask, 1), [mask.shape[2] - mask.shape[1]], axis=2)
    own = jnp.flip(padded(jnp.flip(padded(own, 2), 2), 2, _SPAN), 2)  # its ranges are filled up in front
    sees = jnp.concatenate([padded(prefix, 2, _SPAN), own], axis=2)
    # Not infinite, as a whole range may be hidden. The merge then gives it no weight.
    return jnp.tile(jnp.where(sees, 0, jnp.float32(-1e30)), (1, heads, 1))


def attend(own: jax.Array, prefix: Sequence[jax.Array], bias: jax.Array) -> jax.Array:
    """What each query sees, [B, U, N, H]."""
    (size, count, _), (*_, length, width) = bias.shape, own.shape
    ranges, early, dtype = bias.shape[2] // _SPAN, prefix[0].shape[1] // _SPAN, own.dtype

    def attend_to_range(
        own: Ref, prefix: Sequence[Ref], bias: Ref, parts: Ref, logs: Ref, *, sample: Any, part: Any, block: Any
    ) -> None:
        rows, columns = nth(block // (width // _COLUMNS), ROWS), nth(block % (width // _COLUMNS), _COLUMNS)

        def run(query: Ref, key: Ref, value: Ref, hidden: Ref, arrived: Ref) -> None:
            @pl.when(part < early)
            def _() -> None:
                fetch(prefix[0].at[sample, nth(part, _SPAN)], key, arrived)
                fetch(prefix[1].at[sample, nth(part, _SPAN), columns], value, arrived)

            @pl.when(part >= early)
            def _() -> None:
                first = count + length - (ranges - part) * _SPAN
                fetch(own.at[sample, pl.ds(pl.multiple_of(first, GRAIN), _SPAN)], key, arrived)
                fetch(own.at[sample, pl.ds(pl.multiple_of(first + length, GRAIN), _SPAN), columns], value, arrived)

            fetch(own.at[sample, rows], query, arrived)
            fetch(bias.at[sample, rows, nth(part, _SPAN)], hidden, arrived)
            plgpu.barrier_wait(arrived)
            scores = kernels.product(query, key.transpose((1, 0))) * width**-0.5 + hidden[...]
            largest = scores.max(axis=1)
            weights = jnp.exp(scores - _for_each_key(largest))
            total = weights.sum(axis=1)
            seen = kernels.product((weights / _for_each_key(total)).astype(dtype), value)
            logs[sample, part, rows] = largest + jnp.log(total)
            store(seen, parts.at[sample, part, rows, columns])

        tiles = (plgpu.SMEM(shape, dtype) for shape in ((ROWS, width), (_SPAN, width), (_SPAN, _COLUMNS)))
        pl.run_scoped(run, *tiles, plgpu.SMEM((ROWS, _SPAN), jnp.float32), plgpu.Barrier(num_arrivals=4))

    out = jax.ShapeDtypeStruct((size, ranges, count, width), dtype), jax.ShapeDtypeStruct((size, ranges, count), "f4")
    run = kernel(attend_to_range, out, sample=size, part=ranges, block=count // ROWS * width // _COLUMNS)
    seen = jax.ShapeDtypeStruct((size, length, count // length, width), dtype)
    merge = kernel(_merge, seen, sample=size, token=length, head=count // length)
    return merge(*run(own.reshape(size, -1, width), prefix, bias))


def _merge(parts: Ref, logs: Ref, seen: Ref, *, sample: Any, token: Any, head: Any) -> None:
    places = [(sample, part, head * seen.shape[1] + token) for part in range(parts.shape[1])]
    own_logs, own = [logs[place] for place in places], [parts[place].astype(jnp.float32) for place in places]
    largest = functools.reduce(jnp.maximum, own_logs)
    weights = [jnp.exp(log - largest) for log in own_logs]
    merged = jnp.divide(sum(map(jnp.multiply, weights, own)), sum(weights))
    seen[sample, token, head] = merged.astype(seen.dtype)


def _for_each_key(values: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(values, (ROWS, _SPAN), [0])
