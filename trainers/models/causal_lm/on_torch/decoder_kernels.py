"""One step of the decoder in Triton, for a Hopper card. `Decoder.hidden` is its plain twin."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from trainers.backends.on_torch.few_rows import EARLY, Norm, add_and_norm, launch_next, prefetch_bytes, sum_of, wait
from trainers.models.causal_lm.on_torch.decoder import Decoder, Layer
from trainers.models.causal_lm.on_torch.product_kernel import gated, product
from trainers.models.causal_lm.rollout import Rows

_AHEAD = 6 * 2**20  # bytes that a kernel has the card's cache fetch for a later one. More would hold up its own.


def hidden(decoder: Decoder, rows: Rows, caches: Sequence[Tensor], attend: Callable[..., Tensor]) -> Tensor:
    """The head's input for each row's last token, whose keys and values go into the caches."""
    epsilon, layers, x, branch = decoder.size.norm_epsilon, decoder.layers, decoder.embed(rows.token)[:, None], None
    for layer, after, cache in zip(layers, layers[1:] + layers[:1], caches, strict=True):
        x, y = add_and_norm(x, branch, Norm(epsilon, layer.attention_norm))
        query = _queries(product(y, layer.qkv), layer, decoder.rotations, cache, rows, epsilon)
        seen = attend(query, cache, _start(layer.output)).flatten(1)
        branch = product(seen, layer.output, _start(layer.gate_up, _AHEAD // 2))
        x, y = add_and_norm(x, branch, Norm(epsilon, layer.mlp_norm))
        branch = product(gated(y, layer.gate_up, _start(layer.down)), layer.down, _start(after.qkv))
    return add_and_norm(x, branch, Norm(epsilon, decoder.norm))[1]


def _start(weight: Tensor, size: int = _AHEAD) -> Tensor:
    return weight.view(-1)[: size // weight.itemsize]


def _queries(
    parts: Tensor, layer: Layer, rotations: Sequence[Tensor], cache: Tensor, rows: Rows, epsilon: float
) -> Tensor:
    """Finish the heads whose products `parts` has. Keys and values go into the cache."""
    (splits, count, columns), (_, page, _, kv_heads, width) = parts.shape, cache.shape
    query = cache.new_empty(count, heads := columns // width - 2 * kv_heads, width)
    ahead = min(cache[0].nbytes, 128 * triton.cdiv(_AHEAD, 128 * count))
    _finish_heads[(count,)](
        parts, layer.qkv_bias, layer.query_norm, layer.key_norm, *rotations, query, cache, rows.position, rows.pages,
        rows.pages.shape[1], ahead, epsilon, splits, heads, kv_heads, width, page,
        triton.next_power_of_2(columns // width), **EARLY,
    )  # fmt: skip
    return query


@triton.jit(do_not_specialize=["pages_of_row"])
def _finish_heads(
    parts, bias, query_norm, key_norm, cosines, sines, query, cache, positions, pages, pages_of_row, ahead, epsilon,
    splits: tl.constexpr, heads: tl.constexpr, kv_heads: tl.constexpr, width: tl.constexpr, page: tl.constexpr,
    HEADS: tl.constexpr,
):  # fmt: skip
    """While the `parts` are still being made, it reads its tables, and prefetches the start of the row's keys."""
    row, head, dims = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, width // 2)[None, :]
    half, columns, at = width // 2, (heads + 2 * kv_heads) * width, head * width + dims
    is_query, turns, inside = head < heads, head < heads + kv_heads, head < heads + 2 * kv_heads
    position, own_pages, token = tl.load(positions + row), pages + row * pages_of_row, 2 * kv_heads * width
    prefetch_bytes(cache + tl.load(own_pages).to(tl.int64) * page * token, ahead)
    place = tl.load(own_pages + position // page).to(tl.int64) * page + position % page
    to = tl.where(is_query, query + row * heads * width + at, cache + place * token - heads * width + at)
    cos, sin = tl.load(cosines + position * width + dims), tl.load(sines + position * width + dims)
    if bias is not None:
        first_bias, second_bias = tl.load(bias + at, inside), tl.load(bias + half + at, inside)
    wait()
    launch_next()
    first = sum_of(parts + row * columns + at, inside, tl.num_programs(0) * columns, splits)
    second = sum_of(parts + row * columns + half + at, inside, tl.num_programs(0) * columns, splits)
    if bias is not None:
        first, second = first + first_bias, second + second_bias
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / width + epsilon)
        scale = tl.where(is_query, query_norm + dims, key_norm + dims)
        first *= tl.where(turns, factor * tl.load(scale), 1.0)
        second *= tl.where(turns, factor * tl.load(scale + half), 1.0)
    tl.store(to, tl.where(turns, first * cos - second * sin, first), inside)
    tl.store(to + half, tl.where(turns, second * cos + first * sin, second), inside)
