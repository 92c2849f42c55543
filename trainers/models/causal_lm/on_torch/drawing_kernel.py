"""`drawing.draw` without top-k and top-p, in Triton. It computes to the base 2, with the card's quick logarithm.

Noise costs more than reading the logits. So each thread only bounds the scores of its stripe of the candidates from
above, and then the few stripes that may hold the winner are scored exactly.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from trainers.backends.on_torch.few_rows import ON_A_CARD

_LN_2 = tl.constexpr(math.log(2))


def draw(
    logits: Tensor, keys: Tensor, index: Tensor, is_end: Tensor, min_tokens: int, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, log_probs = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.float32)
    arrays = logits.contiguous(), keys, index, is_end, min_tokens, temperature, tokens, log_probs
    count, threads, each = logits.shape[1], 512, 8
    blocks = triton.next_power_of_2(triton.cdiv(count, threads * each))
    _draw[(len(logits),)](*arrays, count, blocks, threads, each, num_warps=threads // 32)
    return tokens, log_probs


@triton.jit
def _log2(x):
    return libdevice.fast_log2f(x) if ON_A_CARD else tl.log2(x)


@triton.jit
def _hash(x):
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _read(logits, candidates, count, seed, factor):
    """The logits times the factor, and the uniform shares from which their noise is made."""
    scaled = factor * tl.load(logits + candidates, candidates < count, float("-inf")).to(tl.float32)
    return scaled, (_hash(seed ^ candidates.to(tl.uint32)) | 1).to(tl.float32) * 2.0**-32


@triton.jit
def _exponential(share):
    """`-log2(1 - share)`, which is more than `share`. The quick logarithm is too coarse near 1."""
    series = share * (1 + share * (1 / 2 + share * (1 / 3 + share / 4))) / _LN_2
    return tl.where(share < 1 / 64, series, -_log2(tl.maximum(1 - share, 2.0**-24)))


@triton.jit
def _draw(
    logits, keys, index, is_end, min_tokens, temperature, tokens, log_probs,
    count: tl.constexpr, BLOCKS: tl.constexpr, THREADS: tl.constexpr, EACH: tl.constexpr,
):  # fmt: skip
    row, heat, threads, own = tl.program_id(0), tl.load(temperature), tl.arange(0, THREADS), tl.arange(0, EACH)[None, :]
    seed = _hash(_hash(tl.load(keys + row).to(tl.uint32)) + tl.load(index + row).to(tl.uint32))
    logits, factor = logits + row * count, 1 / (tl.where(heat > 0, heat, 1.0) * _LN_2)
    bars_ends = tl.load(index + row) < min_tokens

    bounds = tl.full([THREADS], float("-inf"), tl.float32)
    largest, total = tl.full([THREADS], -1e30, tl.float32), tl.zeros([THREADS], tl.float32)
    for first in range(0, count, THREADS * EACH):
        scaled, share = _read(logits, first + threads[:, None] * EACH + own, count, seed, factor)
        bounds = tl.maximum(bounds, tl.max(scaled - _log2(share) * (heat > 0), 1))
        top = tl.maximum(largest, tl.max(scaled, 1))
        largest, total = top, total * tl.exp2(largest - top) + tl.sum(tl.exp2(scaled - top[:, None]), 1)

    best, token = tl.full([], -3e38, tl.float32), tl.full([], count - 1, tl.int32)
    while tl.max(bounds) >= best:
        thread = tl.argmax(bounds, 0)
        stripe = (tl.arange(0, BLOCKS)[:, None] * THREADS + thread) * EACH + own
        logit, uniform = _read(logits, stripe, count, seed, factor)
        is_barred = tl.load(is_end + stripe, (stripe < count) & bars_ends, 0)
        scores = tl.where(is_barred, float("-inf"), logit - _log2(_exponential(uniform)) * (heat > 0))
        score = tl.max(scores)
        winner = tl.min(tl.where(scores == score, stripe, count - 1))
        token = tl.where((score > best) | (score == best) & (winner < token), winner, token)
        best, bounds = tl.maximum(best, score), tl.where(threads == thread, float("-inf"), bounds)

    peak = tl.max(largest)
    log_total = tl.log2(tl.sum(total * tl.exp2(largest - peak)))
    tl.store(tokens + row, token)
    tl.store(log_probs + row, (factor * tl.load(logits + token) - peak - log_total) * _LN_2)
