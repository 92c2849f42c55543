"""One step of the decoder in Triton, for a Hopper card. `Decoder.hidden` is its plain twin."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from trainers.backends.on_torch.few_rows import EARLY, Norm, add_and_norm, launch_next, sum_of, wait
from trainers.models.causal_lm.on_torch.decoder import Decoder, Layer
from trainers.models.causal_lm.on_torch.product_kernel import gated, product


def hidden(
    decoder: Decoder,
    tokens: Tensor,
    positions: Tensor,
    caches: Sequence[Tensor],
    places: Tensor,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """The last layer's output for a token of each row. Its keys and values go to `places` in the caches."""
    x, rotation = decoder.embed(tokens, positions)
    epsilon, x, branch = decoder.size.norm_epsilon, x[:, None], None
    for layer, cache in zip(decoder.layers, caches, strict=True):
        x, y = add_and_norm(x, branch, Norm(epsilon, layer.attention_norm))
        query = _queries(product(y, layer.qkv), layer, rotation, cache, places, epsilon)
        seen = attend(query, cache, layer.output).flatten(1)
        x, y = add_and_norm(x, product(seen, layer.output), Norm(epsilon, layer.mlp_norm))
        branch = product(gated(y, layer.gate_up), layer.down)
    return add_and_norm(x, branch, Norm(epsilon, decoder.norm))[0][:, 0]


def _queries(
    parts: Tensor, layer: Layer, rotation: Sequence[Tensor], cache: Tensor, places: Tensor, epsilon: float
) -> Tensor:
    """Finish the heads whose products `parts` has. Keys and values go into the cache."""
    (splits, rows, columns), (kv_heads, width) = parts.shape, cache.shape[-2:]
    query = cache.new_empty(rows, heads := columns // width - 2 * kv_heads, width)
    _finish_heads[(rows,)](
        parts, layer.qkv_bias, layer.query_norm, layer.key_norm, *rotation, query, cache, places, epsilon,
        splits, heads, kv_heads, width, triton.next_power_of_2(columns // width), **EARLY,
    )  # fmt: skip
    return query


@triton.jit
def _finish_heads(
    parts, bias, query_norm, key_norm, cosines, sines, query, cache, places, epsilon,
    splits: tl.constexpr, heads: tl.constexpr, kv_heads: tl.constexpr, width: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    row, head, dims = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, width // 2)[None, :]
    half, columns, at = width // 2, (heads + 2 * kv_heads) * width, head * width + dims
    is_query, turns, inside = head < heads, head < heads + kv_heads, head < heads + 2 * kv_heads
    wait()
    launch_next()
    cos, sin = tl.load(cosines + row * width + dims), tl.load(sines + row * width + dims)
    in_cache = cache + (tl.load(places + row) * 2 * kv_heads - heads) * width + at
    to = tl.where(is_query, query + row * heads * width + at, in_cache)
    first = sum_of(parts + row * columns + at, inside, tl.num_programs(0) * columns, splits)
    second = sum_of(parts + row * columns + half + at, inside, tl.num_programs(0) * columns, splits)
    if bias is not None:
        first, second = first + tl.load(bias + at, inside), second + tl.load(bias + half + at, inside)
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / width + epsilon)
        scale = tl.where(is_query, query_norm + dims, key_norm + dims)
        first *= tl.where(turns, factor * tl.load(scale), 1.0)
        second *= tl.where(turns, factor * tl.load(scale + half), 1.0)
    tl.store(to, tl.where(turns, first * cos - second * sin, first), inside)
    tl.store(to + half, tl.where(turns, second * cos + first * sin, second), inside)
