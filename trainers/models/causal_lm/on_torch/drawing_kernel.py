"""`drawing.draw` without top-k and top-p, in Triton: one pass over the logits, with the card's quick logarithm."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from trainers.backends.on_torch.few_rows import ON_A_CARD


def draw(
    logits: Tensor, keys: Tensor, index: Tensor, may_end: Tensor, is_end: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, log_probs = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.float32)
    arrays = logits.contiguous(), keys, index, may_end, is_end, temperature, tokens, log_probs
    _draw[(len(logits),)](*arrays, logits.shape[1], 4096, num_warps=16)
    return tokens, log_probs


@triton.jit
def _log(x):
    return libdevice.fast_logf(x) if ON_A_CARD else tl.log(x)


@triton.jit
def _hash(x):
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _draw(
    logits, keys, index, may_end, is_end, temperature, tokens, log_probs, count: tl.constexpr, BLOCK: tl.constexpr
):
    row, heat = tl.program_id(0), tl.load(temperature)
    seed = _hash(_hash(tl.load(keys + row).to(tl.uint32)) + tl.load(index + row).to(tl.uint32))
    logits, factor, bars_ends = logits + row * count, 1 / tl.where(heat > 0, heat, 1.0), ~tl.load(may_end + row)
    best, winners = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    largest, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        candidates = first + tl.arange(0, BLOCK)
        scaled = factor * tl.load(logits + candidates, candidates < count, float("-inf")).to(tl.float32)
        bits = _hash(seed ^ candidates.to(tl.uint32))
        share = tl.minimum((bits >> 1).to(tl.float32) + 0.5, 2.0**31 - 128) * 2.0**-31
        series = share * (1 + share * (1 / 2 + share * (1 / 3 + share / 4)))  # the quick logarithm is coarse near 1
        scores = scaled - _log(tl.where(share < 1 / 64, series, -_log(1 - share))) * (heat > 0)
        scores = tl.where(tl.load(is_end + candidates, candidates < count, 0) & bars_ends, float("-inf"), scores)
        best, winners = tl.maximum(best, scores), tl.where(scores > best, candidates, winners)
        ratio = tl.exp(-tl.abs(scaled - largest))
        largest, total = tl.maximum(largest, scaled), tl.where(scaled > largest, total * ratio + 1, total + ratio)
    token, top = tl.min(tl.where(best == tl.max(best), winners, count - 1)), tl.max(largest)
    tl.store(tokens + row, token)
    tl.store(log_probs + row, factor * tl.load(logits + token) - top - tl.log(tl.sum(total * tl.exp(largest - top))))
