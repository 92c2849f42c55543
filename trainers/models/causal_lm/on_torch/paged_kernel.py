"""`paged_attention.plain` in Triton, with each row's keys split among blocks, so that few long rows fill the card.

Each block attends over one range of a row's pages, and a second kernel merges the ranges. A range has a fixed size, so
a row's rounding does not depend on the other rows. Heads that share keys read them once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.backends.on_torch.few_rows import EARLY, launch_next, prefetch, spans, wait

_RANGE = 8  # pages
_MERGED = 8  # ranges at once


def attend(query: Tensor, cache: Tensor, pages: Tensor, lengths: Tensor, *ahead: Tensor) -> Tensor:
    """At its end, the card's cache fetches the weights that are `ahead`.

    All tensors must be contiguous. `pages` and `lengths` are read while the kernel before this one still runs.
    """
    (rows, heads, width), (_, page, _, kv_heads, _) = query.shape, cache.shape
    group, ranges, out = heads // kv_heads, triton.cdiv(pages.shape[1], _RANGE), torch.empty_like(query)
    parts = out if ranges == 1 else query.new_empty(rows, heads, ranges, width)
    log_totals = query.new_empty(rows, heads, ranges, dtype=torch.float32)
    fetched, scale = spans(*ahead), math.log2(math.e) / math.sqrt(width)  # logarithms are to base 2
    _attend_to_range[rows, kv_heads, ranges](
        query, cache, pages, lengths, parts, log_totals, fetched if ranges == 1 else (), pages.shape[1], ranges,
        scale, kv_heads, group, max(16, triton.next_power_of_2(group)), width, page, _RANGE * page,
        num_stages=2, num_warps=cache.itemsize, **EARLY,  # a page in float32 needs the registers of four warps
    )  # fmt: skip
    if ranges > 1:
        _merge[rows, heads](
            parts, log_totals, lengths, out, fetched, ranges, heads, width, _RANGE * page, _MERGED, num_warps=1, **EARLY
        )
    return out


@triton.jit
def _attend_to_range(
    query, cache, pages, lengths, parts, log_totals, ahead, pages_of_row, ranges, scale,
    kv_heads: tl.constexpr, group: tl.constexpr, padded_group: tl.constexpr, width: tl.constexpr, page: tl.constexpr,
    span: tl.constexpr,
):  # fmt: skip
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, end = part * span, tl.minimum(tl.load(lengths + row).to(tl.int32), (part + 1) * span)
    starts = first + page * tl.arange(0, span // page)
    numbers = tl.load(pages + row * pages_of_row + starts // page, starts < end, 0)
    if first < end:
        wait()
        members, dims, offsets = tl.arange(0, padded_group), tl.arange(0, width)[None, :], tl.arange(0, page)
        own, is_member = (row * kv_heads + head) * group + members, members < group
        queries = tl.load(query + own[:, None] * width + dims, mask=is_member[:, None], other=0.0)
        within_page = offsets[:, None] * (2 * kv_heads * width) + head * width + dims

        largest = tl.full([padded_group], float("-inf"), tl.float32)
        total = tl.zeros([padded_group], tl.float32)
        seen = tl.zeros([padded_group, width], tl.float32)
        for start in range(first, end, page):
            number = tl.sum(tl.where(starts == start, numbers, 0)).to(tl.int64)
            at, filled = cache + number * (page * 2 * kv_heads * width) + within_page, start + offsets < end
            keys = tl.load(at, mask=filled[:, None], other=0.0)
            values = tl.load(at + kv_heads * width, mask=filled[:, None], other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where(filled[None, :], scores, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            seen = tl.dot(weights.to(values.dtype), values, seen * decay[:, None], input_precision="ieee")
            total, largest = total * decay + tl.sum(weights, 1), new_largest

        launch_next()
        prefetch(ahead)
        place = own.to(tl.int64) * ranges + part
        tl.store(parts + place[:, None] * width + dims, seen / total[:, None], mask=is_member[:, None])
        tl.store(log_totals + place, largest + tl.log2(total), mask=is_member)


@triton.jit
def _merge(
    parts, log_totals, lengths, out, ahead, ranges,
    heads: tl.constexpr, width: tl.constexpr, span: tl.constexpr, merged: tl.constexpr,
):  # fmt: skip
    row, dims = tl.program_id(0), tl.arange(0, width)
    own, used = (row * heads + tl.program_id(1)).to(tl.int64), tl.cdiv(tl.load(lengths + row).to(tl.int32), span)
    wait()
    largest = tl.full([1], float("-inf"), tl.float32)
    total = tl.zeros([1], tl.float32)
    seen = tl.zeros([width], tl.float32)
    for first in range(0, used, merged):
        part = first + tl.arange(0, merged)
        place, is_used = own * ranges + part, part < used
        logs = tl.load(log_totals + place, mask=is_used, other=float("-inf"))
        values = tl.load(parts + place[:, None] * width + dims[None, :], mask=is_used[:, None], other=0.0)
        new_largest = tl.maximum(largest, tl.max(logs, 0))
        weights, decay = tl.exp2(logs - new_largest), tl.exp2(largest - new_largest)
        seen = seen * decay + tl.sum(weights[:, None] * values, 0)
        total, largest = total * decay + tl.sum(weights, 0), new_largest
    tl.store(out + own * width + dims, seen / total)
    prefetch(ahead)
