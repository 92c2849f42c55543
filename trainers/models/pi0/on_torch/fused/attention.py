"""The suffix's heads and their attention, and the way back through that.

A row's `own` heads are [N + 2, H]: its rotated queries, its rotated key and its value. The heads share their keys, and
so count as more queries. Each block takes some of those and one range of keys, and a second kernel merges the ranges.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers.backends.on_torch.few_rows import EARLY, Tile, prefetch, spans, sum_of, two_products, wait
from trainers.backends.on_torch.layers import Rotation

_SPAN = tl.constexpr(64)  # keys in a range


def heads_of(x: Tensor, query: Tensor, key_value: Tensor, rotation: Rotation, *ahead: Tensor) -> Tensor:
    """Project rows by the weights [N, width, H] and [2, width, H], and prefetch what lies `ahead`."""
    (heads, depth, width), options = query.shape, Tile(32 if len(x) <= 16 else 16, 128, 5).options(len(x))
    own, strides = x.new_empty(len(x), heads + 2, width), (*query.stride()[:2], *key_value.stride()[:2])
    _rotated_products[triton.cdiv(len(x), options["ROWS"]), width // 2 // options["COLUMNS"], heads + 2](
        x, query, key_value, *rotation, own, spans(*ahead), *strides, heads, depth, width, **options
    )
    return own


@triton.jit(do_not_specialize=["count"])
def _rotated_products(
    x, query, key_value, cosines, sines, own, ahead, query_head, query_stride, key_head, key_stride,
    heads: tl.constexpr, depth: tl.constexpr, width: tl.constexpr,
    count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    head, half, inside = tl.program_id(2), width // 2, rows[:, None] < count
    if head < heads:
        weight, stride = query + head * query_head, query_stride
    else:
        weight, stride = key_value + (head - heads) * key_head, key_stride
    prefetch(ahead)
    wait()
    angle, turns = rows[:, None] * half + columns[None, :], inside & (head <= heads)
    cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0)
    first, second = two_products(x, rows, count, weight + columns, weight + half + columns, stride, depth, DEPTH)
    at = own + (rows[:, None] * (heads + 2) + head) * width + columns[None, :]
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + half, second * cos + first * sin, inside)


class Attention(NamedTuple):
    """A suffix's `own` heads, the prefix's keys and values [B, S, 1, H], and the `mask` [B, U, S + U]."""

    own: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor

    def seen(self, *ahead: Tensor) -> tuple[Tensor, Tensor]:
        """What each query sees [rows, N, H], and the logarithm of its softmax's denominator.

        The memory would be idle for most of this time, so it prefetches what lies `ahead`.
        """
        (grid, sizes), seen = self._blocks(), torch.empty_like(self.own[:, 2:])
        count, ranges, width = seen.shape[:2].numel(), grid[1], seen.shape[2]
        parts = seen.new_empty(count, ranges, width)
        logs, log_totals = (seen.new_empty(count, each, dtype=torch.float32) for each in (ranges, 1))
        _attend_to_range[grid](*self, parts, logs, spans(*ahead), **sizes)
        _merge[(count,)](
            parts, logs, seen, log_totals, ranges, triton.next_power_of_2(ranges), width, num_warps=1, **EARLY
        )
        return seen, log_totals

    def pulled_back(self, error: Tensor, seen: Tensor, log_totals: Tensor, rotation: Rotation) -> Tensor:
        """From the gradient of `seen`, that of the heads before they were rotated."""
        (grid, sizes), (rows, heads, width), out = self._blocks(), seen.shape, torch.empty_like(self.own)
        by_range, by_queries = seen.new_empty(grid[1], *seen.shape), seen.new_empty(grid[0], rows, 2, width)
        _pull_back_range[grid](
            *self, error, seen, log_totals, by_range, by_queries, **sizes, num_warps=8 if sizes["QUERIES"] == 64 else 4
        )
        _turn_back[rows, heads + 2](
            by_range, by_queries, *rotation, out, grid[1], grid[0], heads, width, num_warps=1, **EARLY
        )
        return out

    def _blocks(self) -> tuple[tuple[int, int, int], dict[str, Any]]:
        (size, length, _), prefix, heads, width = self.mask.shape, self.keys.shape[1], *self.own[:, 2:].shape[1:]
        queries, ranges = (
            16 if length <= 16 else 64,
            triton.cdiv(prefix, _SPAN.value) + triton.cdiv(length, _SPAN.value),
        )
        sizes = {"prefix": prefix, "length": length, "heads": heads, "width": width, "QUERIES": queries}
        return (triton.cdiv(length * heads, queries), ranges, size), sizes | EARLY


@triton.jit
def _block(own, keys, values, mask, prefix, length, heads: tl.constexpr, width: tl.constexpr, QUERIES: tl.constexpr):
    """This block's queries, keys, values and scores. First come the queries' numbers, and which of those exist."""
    index, part, sample = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.program_id(1), tl.program_id(2)
    row, is_query, dims = sample * length + index // heads, index < length * heads, tl.arange(0, width)[None, :]
    if part * _SPAN < prefix:
        first, before, count, stride = part * _SPAN, 0, prefix, width
        keys, values = keys + sample * prefix * width, values + sample * prefix * width
    else:
        first, before, count, stride = (part - tl.cdiv(prefix, _SPAN)) * _SPAN, prefix, length, (heads + 2) * width
        keys = own + (sample * length * (heads + 2) + heads) * width
        values = keys + width
    tokens = first + tl.arange(0, _SPAN)
    at, is_token = tokens[:, None] * stride + dims, tokens < count
    wait()
    query = tl.load(own + (row * (heads + 2) + index % heads)[:, None] * width + dims, is_query[:, None], 0.0)
    key, value = tl.load(keys + at, is_token[:, None], 0.0), tl.load(values + at, is_token[:, None], 0.0)
    pairs = is_query[:, None] & is_token[None, :]
    sees = tl.load(mask + row[:, None] * (prefix + length) + before + tokens[None, :], pairs, 0)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * width**-0.5
    # Not infinite, as a whole range may be hidden. The merge then gives it no weight.
    return sample * length * heads + index, is_query, query, key, value, tl.where(sees, scores, -1e30)


@triton.jit(do_not_specialize=["prefix", "length"])
def _attend_to_range(
    own, keys, values, mask, parts, logs, ahead, prefix, length,
    heads: tl.constexpr, width: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    number, is_query, _, _, value, scores = _block(own, keys, values, mask, prefix, length, heads, width, QUERIES)
    largest = tl.max(scores, 1)
    prefetch(ahead)  # any sooner, it would hold up the keys
    weights = tl.exp(scores - largest[:, None])
    total, place = tl.sum(weights, 1), number * tl.num_programs(1) + tl.program_id(1)
    seen = tl.dot((weights / total[:, None]).to(value.dtype), value, input_precision="ieee")
    tl.store(parts + place[:, None] * width + tl.arange(0, width)[None, :], seen, is_query[:, None])
    tl.store(logs + place, largest + tl.log(total), is_query)


@triton.jit
def _merge(parts, logs, seen, log_totals, ranges, RANGES: tl.constexpr, width: tl.constexpr):
    number, part, dims = tl.program_id(0), tl.arange(0, RANGES), tl.arange(0, width)
    wait()
    own = tl.load(parts + (number * ranges + part[:, None]) * width + dims[None, :], part[:, None] < ranges, 0.0)
    own_logs = tl.load(logs + number * ranges + part, part < ranges, float("-inf"))
    weights = tl.exp(own_logs - tl.max(own_logs))
    tl.store(seen + number * width + dims, tl.sum(weights[:, None] * own, 0) / tl.sum(weights))
    tl.store(log_totals + number, tl.max(own_logs) + tl.log(tl.sum(weights)))


@triton.jit(do_not_specialize=["prefix", "length"])
def _pull_back_range(
    own, keys, values, mask, errors, seen, log_totals, by_range, by_queries, prefix, length,
    heads: tl.constexpr, width: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """This block's share in the gradients of its queries, and of its keys and values if they are the suffix's."""
    number, is_query, query, key, value, scores = _block(own, keys, values, mask, prefix, length, heads, width, QUERIES)
    rows, dims = tl.num_programs(2) * length, tl.arange(0, width)[None, :]
    at = number[:, None] * width + dims
    error = tl.load(errors + at, is_query[:, None], 0.0)
    mean = tl.sum(error.to(tl.float32) * tl.load(seen + at, is_query[:, None], 0.0), 1)
    shares = tl.exp(scores - tl.load(log_totals + number, is_query, 0.0)[:, None])
    pulls = (shares * (tl.dot(error, tl.trans(value), input_precision="ieee") - mean[:, None]) * width**-0.5).to(
        key.dtype
    )
    at += tl.program_id(1) * rows * heads * width
    tl.store(by_range + at, tl.dot(pulls, key, input_precision="ieee"), is_query[:, None])
    first = (tl.program_id(1) - tl.cdiv(prefix, _SPAN)) * _SPAN
    if first >= 0:
        tokens = first + tl.arange(0, _SPAN)[:, None]
        place = by_queries + (tl.program_id(0) * rows + tl.program_id(2) * length + tokens) * 2 * width + dims
        tl.store(place, tl.dot(tl.trans(pulls), query, input_precision="ieee"), tokens < length)
        tl.store(place + width, tl.dot(tl.trans(shares.to(key.dtype)), error, input_precision="ieee"), tokens < length)


@triton.jit
def _turn_back(
    by_range, by_queries, cosines, sines, out,
    ranges: tl.constexpr, tiles: tl.constexpr, heads: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    """Add up the blocks' shares in one head's gradient, and rotate it back."""
    row, head, rows, half = tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.arange(0, width // 2)
    dims = half[:, None] + tl.arange(0, 2)[None, :] * (width // 2)
    wait()
    cos = tl.load(cosines + row * (width // 2) + half, head <= heads, 1.0)
    sin = tl.load(sines + row * (width // 2) + half, head <= heads, 0.0)
    if head < heads:
        total = sum_of(by_range + (row * heads + head) * width + dims, True, rows * heads * width, ranges)
    else:
        total = sum_of(by_queries + (row * 2 + head - heads) * width + dims, True, rows * 2 * width, tiles)
    first, second = tl.split(total)
    tl.store(
        out + (row * (heads + 2) + head) * width + dims, tl.join(first * cos + second * sin, second * cos - first * sin)
    )
