"""A Triton kernel by which each slot's new token attends to that slot's cache.

The kernel reads no further than a cache has been filled.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    query, cache, lengths, out, slot_stride, scale,
    kv_heads: tl.constexpr, group: tl.constexpr, padded_group: tl.constexpr, width: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths + slot).to(tl.int32)
    members, dims = tl.arange(0, padded_group)[:, None], tl.arange(0, width)[None, :]
    own = ((slot * kv_heads + head) * group + members) * width + dims
    queries = tl.load(query + own, mask=members < group, other=0.0)
    keys = cache + slot.to(tl.int64) * slot_stride + head * width + dims

    largest = tl.full([padded_group], float("-inf"), tl.float32)
    total = tl.zeros([padded_group], tl.float32)
    seen = tl.zeros([padded_group, width], tl.float32)
    for start in range(0, length, block):
        positions = start + tl.arange(0, block)
        at, filled = keys + positions[:, None] * (2 * kv_heads * width), positions[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(at, mask=filled, other=0.0)), input_precision="ieee") * scale
        scores = tl.where(positions[None, :] < length, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        values = tl.load(at + kv_heads * width, mask=filled, other=0.0)
        seen = seen * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total, largest = total * decay + tl.sum(weights, 1), new_largest
    tl.store(out + own, (seen / total[:, None]).to(out.dtype.element_ty), mask=members < group)


def cached_attention(query: Tensor, cache: Tensor, lengths: Tensor) -> Tensor | None:
    """Attend with contiguous queries [slots, N, H] over a cache [slots, capacity, 2, K, H].

    Heads that share keys read them once. The result is None if the device has too little shared memory for the
    kernel, as an RTX card has for float32 heads of 256.
    """
    (slots, heads, width), kv_heads = query.shape, cache.shape[3]
    group, out = heads // kv_heads, torch.empty_like(query)
    sizes = kv_heads, group, max(16, triton.next_power_of_2(group)), width, _BLOCK
    try:
        _attend[slots, kv_heads](query, cache, lengths, out, cache.stride(0), width**-0.5, *sizes, num_stages=2)
    except triton.OutOfResources:  # raised before anything is launched
        return None
    return out
