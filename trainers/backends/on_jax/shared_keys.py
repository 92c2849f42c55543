"""A prefix's attention on a Hopper card, for heads that share one key head, and so count as more queries.

cuDNN's forward pass is kept. Its backward pass takes five times as long.
A prefix is short, so here a kernel writes the scores' gradient out, and cuBLAS computes the other three products.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn  # `jax.nn` would round the logarithms to bfloat16
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from trainers.backends.on_jax import kernels
from trainers.backends.on_jax.kernels import ROWS, Ref, fetch, kernel, nth, padded
from trainers.backends.on_jax.stack import costly

_SPAN = 64  # keys that are read at once


def suits(query: jax.Array, key: jax.Array) -> bool:
    return key.shape[2:] == (1, 256) and query.shape[1] * query.shape[2] % ROWS == 0


@jax.custom_vjp
def attend(query: jax.Array, key: jax.Array, value: jax.Array, length: jax.Array) -> jax.Array:
    """What queries [B, T, N, H] see of the first `length` [B] keys and values [B, S, 1, H]."""
    return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=length, implementation="cudnn")


def _with_log_totals(query: jax.Array, key: jax.Array, value: jax.Array, length: jax.Array) -> Sequence[jax.Array]:
    """What is seen, and the logarithms [B, N, T] of the softmax's denominators."""
    return cudnn.dot_product_attention(
        query,
        key,
        value,
        q_seqlen=jnp.full_like(length, query.shape[1]),
        kv_seqlen=length,
        scale=query.shape[3] ** -0.5,
        mask_type=cudnn.MaskType.PADDING,
        return_residual=True,
    )


def _forward(*inputs: jax.Array) -> tuple[jax.Array, Any]:
    seen, log_totals = map(costly, _with_log_totals(*inputs))
    return seen, (*inputs, seen, log_totals)


def _backward(kept: Any, error: jax.Array) -> tuple[jax.Array | None, ...]:
    query, key, value, length, seen, log_totals = kept
    size, tokens, _, width = key.shape
    queries, errors = query.reshape(size, -1, width), error.reshape(size, -1, width)
    keys, values = padded(key[:, :, 0], 1, _SPAN), padded(value[:, :, 0], 1, _SPAN)
    means = (error.astype(jnp.float32) * seen).sum(axis=-1).reshape(size, -1)
    out = jax.ShapeDtypeStruct((size, queries.shape[1], keys.shape[1]), query.dtype)
    run = kernel(_pull_back, [out, out], sample=size, block=queries.shape[1] // ROWS)
    shares, pulls = run([queries, errors, log_totals.mT.reshape(size, -1), means], [keys, values], length)
    to_keys, to_values = (own[:, :tokens, None] for own in (pulls.mT @ queries, shares.mT @ errors))
    return (pulls @ keys).reshape(query.shape), to_keys, to_values, None


attend.defvjp(_forward, _backward)


def _pull_back(by_query: Sequence[Ref], by_key: Sequence[Ref], length: Ref, *out: Ref, sample: Any, block: Any) -> None:
    """For a block of queries, the softmax's shares and the gradient of the products before it.

    The queries and their errors stay in registers, which leaves room for two blocks on a core.
    """
    (_, tokens, width), dtype, rows = by_key[0].shape, by_key[0].dtype, nth(block, ROWS)

    def run(tiles: Sequence[Ref], sums: Sequence[Ref], results: Sequence[Ref], started: Ref, arrived: Ref) -> None:
        def start(span: jax.Array | int) -> None:
            for source, tile in zip(by_key, tiles, strict=True):
                fetch(source.at[sample, nth(span, _SPAN)], tile, arrived)

        for source, tile in zip(by_query, (*tiles, *sums), strict=True):
            fetch(source.at[sample, rows], tile, started)
        end = length[sample]
        plgpu.barrier_wait(started)
        query, error = (tile[...] for tile in tiles)
        log_total, mean = (jax.lax.broadcast_in_dim(own[...], (ROWS, _SPAN), [0]) for own in sums)
        plgpu.commit_smem()
        start(0)

        @pl.loop(0, tokens // _SPAN)
        def _(span: jax.Array) -> None:
            plgpu.barrier_wait(arrived)
            scores = kernels.product(query, tiles[0].transpose((1, 0)))
            pull = kernels.product(error, tiles[1].transpose((1, 0)))
            pl.when(span + 1 < tokens // _SPAN)(lambda: start(span + 1))
            is_valid = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1) < end - span * _SPAN
            share = jnp.where(is_valid, jnp.exp(scores * width**-0.5 - log_total), 0)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            results[0][...] = share.astype(dtype)
            results[1][...] = (share * (pull - mean) * width**-0.5).astype(dtype)
            plgpu.commit_smem()
            for result, target in zip(results, out, strict=True):
                plgpu.copy_smem_to_gmem(result, target.at[sample, rows, nth(span, _SPAN)])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pairs = plgpu.SMEM((ROWS, width), dtype), plgpu.SMEM((ROWS,), jnp.float32), plgpu.SMEM((ROWS, _SPAN), dtype)
    pl.run_scoped(run, *([own, own] for own in pairs), plgpu.Barrier(num_arrivals=4), plgpu.Barrier(num_arrivals=2))
