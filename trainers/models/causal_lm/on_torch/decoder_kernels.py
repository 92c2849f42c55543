"""One step of the decoder in Triton, for a Hopper card. `Decoder.hidden` is its plain twin."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from trainers.backends.on_torch.few_rows import EARLY, Norm, Tile, add_and_norm, gated, split_product, sum_of, wait
from trainers.models.causal_lm.on_torch.decoder import Decoder, Layer

_FEW = 64  # rows, past which cuBLAS is faster


def hidden(
    decoder: Decoder,
    tokens: Tensor,
    positions: Tensor,
    caches: Sequence[Tensor],
    places: Tensor,
    attend: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """The last layer's output for a token of each row. Its keys and values go to `places` in the caches."""
    x, rotation = decoder.embed(tokens, positions)
    epsilon, x, branch = decoder.size.norm_epsilon, x[:, None], None
    for layer, cache in zip(decoder.layers, caches, strict=True):
        x, y = add_and_norm(x, branch, Norm(epsilon, layer.attention_norm))
        query = _queries(_product(y, layer.qkv), layer, rotation, cache, places, epsilon)
        x, y = add_and_norm(x, _product(attend(query, cache).flatten(1), layer.output), Norm(epsilon, layer.mlp_norm))
        branch = _product(_gated(y, layer.gate_up), layer.down)
    return add_and_norm(x, branch, Norm(epsilon, decoder.norm))[0][:, 0]


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """How the sum is split does not depend on the rows, so a row is rounded as if it were alone."""
    width, depth = weight.shape
    most = min(depth // 768, 8192 // width)  # more would make a block's work too short, or the blocks too many
    splits = max((count for count in range(1, most + 1) if depth % (128 * count) == 0), default=1)
    if len(x) <= _FEW:
        return split_product(x, weight.T, Tile(64, 128, 4), splits)
    return x.unflatten(1, (splits, -1)).swapaxes(0, 1) @ weight.T.unflatten(0, (splits, -1))


def _gated(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) <= _FEW:
        return gated(x, weight.unflatten(0, (2, -1)).mT, "silu", Tile(32, 64, 5))
    both, out = F.linear(x, weight), x.new_empty(len(x), len(weight) // 2)
    _gate[len(x), triton.cdiv(out.shape[1], 2048)](both, out, out.shape[1], 2048, **EARLY)
    return out


@triton.jit
def _gate(both, out, width: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = both + 2 * row * width + columns, columns < width
    wait()
    opening, content = tl.load(at, inside).to(tl.float32), tl.load(at + width, inside).to(tl.float32)
    tl.store(out + row * width + columns, opening * tl.sigmoid(opening) * content, inside)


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
