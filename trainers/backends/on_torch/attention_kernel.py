"""A prefix's attention in Triton, for heads that share one key head, and so count as more queries.

On a Hopper card, Torch's FlashAttention does not use the card's own matrix instructions, and cuDNN is slow with a mask.
A prefix is short, so the backward pass writes the scores' gradient out, and leaves three of its five products to
cuBLAS. Nothing is summed atomically. Scores are in bits, for `exp2`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LARGE = {"ROWS": 128, "SPAN": 64, "num_warps": 8, "num_stages": 2}
_SMALL = {"ROWS": 64, "SPAN": 64, "num_warps": 4, "num_stages": 3}  # with which one sample fills the card


def attend(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """What queries [B, T, H] see of the valid keys and values [B, S, H], and the logarithms of their denominators.

    `bounds` is a `prefix_mask`.
    """
    (size, count, _), seen = query.shape, torch.empty_like(query)
    log_totals = query.new_empty(size, count, dtype=torch.float32)
    tile = _LARGE if size > 1 else _SMALL
    _attend[triton.cdiv(count, tile["ROWS"]), size](
        query, key, value, bounds, seen, log_totals, *_sizes(query, key), **tile
    )
    return seen, log_totals


def pulled_back(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, log_totals: Tensor, error: Tensor, means: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `attend`'s first three inputs. `means` [B, T] are the products of `error` with what was seen."""
    (size, count, _), tokens = query.shape, key.shape[1]
    shares, pulls = query.new_empty(2, size, count, tokens)
    _pull_back[triton.cdiv(tokens, _LARGE["SPAN"]), triton.cdiv(count, _LARGE["ROWS"]), size](
        query, key, value, bounds, log_totals, error, means, shares, pulls, *_sizes(query, key), DEPTH=64, **_LARGE
    )
    return pulls @ key, pulls.mT @ query, shares.mT @ error


def _sizes(query: Tensor, key: Tensor) -> tuple[Any, ...]:
    return query.shape[1], *key.shape[1:], math.log2(math.e) * key.shape[2] ** -0.5


@triton.jit
def _attend(
    queries, keys, values, bounds, out, log_totals,
    count: tl.constexpr, tokens: tl.constexpr, width: tl.constexpr, scale: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    index, sample, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.arange(0, width)[None, :]
    at, is_query = (sample.to(tl.int64) * count + index)[:, None] * width + dims, index[:, None] < count
    query, end = tl.load(queries + at, is_query, 0.0), tl.load(bounds + 2 * sample + 1)
    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    seen = tl.zeros([ROWS, width], tl.float32)
    for start in range(sample * tokens, end, SPAN):
        own = start + tl.arange(0, SPAN)
        key = tl.load(keys + own[:, None] * width + dims, own[:, None] < end, 0.0)
        value = tl.load(values + own[:, None] * width + dims, own[:, None] < end, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(own[None, :] < end, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        seen = tl.dot(weights.to(value.dtype), value, seen * decay[:, None], input_precision="ieee")
        total, largest = total * decay + tl.sum(weights, 1), new_largest
    total = tl.maximum(total, 1.0)  # it is 0 where no token is valid
    tl.store(out + at, seen * (1 / total)[:, None], is_query)
    tl.store(log_totals + sample * count + index, largest + tl.log2(total), index < count)


@triton.jit
def _pull_back(
    queries, keys, values, bounds, log_totals, errors, means, shares, pulls,
    count: tl.constexpr, tokens: tl.constexpr, width: tl.constexpr, scale: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile of the softmax's `shares`, and of the gradient of the products before it."""
    token, index = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    sample = tl.program_id(2)
    row = sample.to(tl.int64) * count + tl.minimum(index, count - 1)[:, None]
    own = sample * tokens + tl.minimum(token, tokens - 1)[None, :]
    log_total, mean, end = tl.load(log_totals + row), tl.load(means + row), tl.load(bounds + 2 * sample + 1)
    scores, pull = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)
    for start in range(0, width, DEPTH):
        dims = start + tl.arange(0, DEPTH)
        here, there = row * width + dims[None, :], own * width + dims[:, None]
        scores = tl.dot(tl.load(queries + here), tl.load(keys + there), scores, input_precision="ieee")
        pull = tl.dot(tl.load(errors + here), tl.load(values + there), pull, input_precision="ieee")
    share = tl.where(own < end, tl.exp2(scores * scale - log_total), 0.0)
    at, inside = row * tokens + token[None, :], (index[:, None] < count) & (token[None, :] < tokens)
    tl.store(shares + at, share, inside)
    tl.store(pulls + at, share * (pull - mean) * width**-0.5, inside)
