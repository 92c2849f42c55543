"""A prefix's attention in Triton, for heads that share one key head, where no gradient is wanted.

On a Hopper card, Torch's FlashAttention does not use the card's own matrix instructions, and cuDNN is slow with a mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> Tensor:
    """Queries [B, S, N, H] see the valid ones among keys and values [B, S, 1, H]. `bounds` is a `prefix_mask`."""
    (size, tokens, heads, width), seen = query.shape, torch.empty_like(query, memory_format=torch.contiguous_format)
    arrays = query.contiguous(), key.contiguous(), value.contiguous(), bounds, seen
    _attend[triton.cdiv(tokens * heads, 64), size](*arrays, tokens, heads, width, width**-0.5, 64, num_stages=3)
    return seen


@triton.jit
def _attend(
    queries, keys, values, bounds, out,
    tokens: tl.constexpr, heads: tl.constexpr, width: tl.constexpr, scale: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, sample, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1), tl.arange(0, width)[None, :]
    at, is_query = (sample * tokens * heads + index)[:, None] * width + dims, index[:, None] < tokens * heads
    query, end = tl.load(queries + at, is_query, 0.0), tl.load(bounds + 2 * sample + 1)
    largest = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    seen = tl.zeros([BLOCK, width], tl.float32)
    for start in range(sample * tokens, end, BLOCK):
        own = start + tl.arange(0, BLOCK)
        key = tl.load(keys + own[:, None] * width + dims, own[:, None] < end, 0.0)
        value = tl.load(values + own[:, None] * width + dims, own[:, None] < end, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(own[None, :] < end, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        seen = tl.dot(weights.to(value.dtype), value, seen * decay[:, None], input_precision="ieee")
        total, largest = total * decay + tl.sum(weights, 1), new_largest
    tl.store(out + at, seen / tl.maximum(total, 1.0)[:, None], is_query)  # a total is 0 only where no token is valid
