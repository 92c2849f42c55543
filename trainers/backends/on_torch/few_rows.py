"""A transformer layer's parts in Triton, for so few rows that reading the weights and launching take all the time.

Each product is cut into enough blocks to fill a Hopper card, and each kernel is launched while the one before it ends.
Nothing is summed atomically, so results repeat to the bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ON_A_CARD = tl.constexpr(not triton.knobs.runtime.interpret)
"""False in Triton's interpreter, which lacks the card's own instructions."""

_OVERLAPS = tl.constexpr(ON_A_CARD.value and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0))

EARLY = {"launch_pdl": _OVERLAPS.value}
"""How a kernel is launched that calls `wait` before it touches memory."""

_PREFETCH = tl.constexpr("""{
    .reg .pred is_first;
    .reg .u32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 is_first, thread, 0;
    @is_first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@triton.jit
def wait():
    if _OVERLAPS:
        tl.extra.cuda.gdc_wait()


@triton.jit
def launch_next():
    """Let the next kernel's blocks come. Before this one's main loop has ended, they would crowd onto few cores."""
    if _OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()


def spans(*tensors: Tensor) -> tuple[tuple[Tensor, int], ...]:
    """Contiguous tensors as `prefetch` takes them."""
    return tuple((tensor, tensor.nbytes) for tensor in tensors)


@triton.jit
def prefetch(spans):
    """Have the card's cache fetch what a later kernel will read. Each block asks for its share, and does not wait."""
    if _OVERLAPS:
        blocks = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
        block = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        for index in tl.static_range(len(spans)):
            start, size = spans[index]
            share = tl.cdiv(size, 128 * blocks) * 128
            if block * share < size:
                prefetch_bytes(start.to(tl.int64) + block * share, tl.minimum(share, size - block * share))


@triton.jit
def prefetch_bytes(start, count):
    if _OVERLAPS:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [start.to(tl.int64), count], tl.int32, is_pure=False, pack=1)


class Tile(NamedTuple):
    """A product's block: its columns, how much of the summed axis it reads at once, and how many reads overlap."""

    columns: int
    depth: int
    stages: int

    def options(self, count: int) -> dict[str, Any]:
        """The arguments that the kernels of products share, for an input of `count` rows."""
        rows = min(64, max(16, triton.next_power_of_2(count)))
        sizes = {"count": count, "ROWS": rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_stages": self.stages} | EARLY


def split_product(x: Tensor, weight: Tensor, tile: Tile, splits: int, parts: Tensor | None = None) -> Tensor:
    """The `parts` [G * splits, rows, width] whose sum is that of the G products in `x @ weight`.

    `x` is [G, rows, depth] and `weight` [G, depth, width]. With one product, that axis may be left out.
    The tile's depth times `splits` must divide the depth.
    """
    (count, depth), width, options = x.shape[-2:], weight.shape[-1], tile.options(x.shape[-2])
    x, weight = x.view(-1, count, depth), weight.view(-1, depth, width)
    parts = x.new_empty(len(x) * splits, count, width) if parts is None else parts
    _split_product[triton.cdiv(count, options["ROWS"]), width // tile.columns, len(parts)](
        x, weight, parts, *x.stride()[:2], *weight.stride(), width, splits, depth // splits, **options
    )
    return parts


@triton.jit(do_not_specialize=["count"])
def _split_product(
    x, weight, parts, x_group, x_stride, group_stride, stride, column_stride,
    width: tl.constexpr, splits: tl.constexpr, span: tl.constexpr,
    count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part, total = tl.program_id(2), tl.zeros([ROWS, COLUMNS], tl.float32)
    x, weight, first = x + part // splits * x_group, weight + part // splits * group_stride, part % splits * span
    wait()
    for start in range(0, span, DEPTH):
        along = first + start + tl.arange(0, DEPTH)
        own = tl.load(x + rows[:, None] * x_stride + along[None, :], rows[:, None] < count, 0.0)
        piece = tl.load(weight + along[:, None] * stride + columns[None, :] * column_stride)
        total = tl.dot(own, piece.to(own.dtype), total, input_precision="ieee")
    launch_next()
    tl.store(parts + (part * count + rows[:, None]) * width + columns[None, :], total, rows[:, None] < count)


@triton.jit
def two_products(x, rows, count, first, second, stride, depth: tl.constexpr, DEPTH: tl.constexpr):
    """The products of some `rows` of `x` with the columns that start at `first`, and with those at `second`."""
    one = tl.zeros([rows.shape[0], first.shape[0]], tl.float32)
    other = tl.zeros([rows.shape[0], first.shape[0]], tl.float32)
    for start in range(0, depth, DEPTH):
        along = start + tl.arange(0, DEPTH)
        own, down = (
            tl.load(x + rows[:, None] * depth + along[None, :], rows[:, None] < count, 0.0),
            along[:, None] * stride,
        )
        one = tl.dot(own, tl.load(first[None, :] + down).to(own.dtype), one, input_precision="ieee")
        other = tl.dot(own, tl.load(second[None, :] + down).to(own.dtype), other, input_precision="ieee")
    launch_next()
    return one, other


def gated(x: Tensor, weights: Tensor, tile: Tile, slopes: Tensor | None = None) -> Tensor:
    """`gelu(x @ weights[0]) * (x @ weights[1])`. Its derivatives by the two products go to `slopes`."""
    (_, depth, width), options = weights.shape, tile.options(len(x))
    out = x.new_empty(len(x), width)
    _gated[triton.cdiv(len(x), options["ROWS"]), width // tile.columns](
        x, weights, out, slopes, *weights.stride(), depth, width, **options
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _gated(
    x, weights, out, slopes, pair_stride, stride, column_stride, depth: tl.constexpr, width: tl.constexpr,
    count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, at, inside = (
        weights + columns * column_stride,
        rows[:, None] * width + columns[None, :],
        rows[:, None] < count,
    )
    wait()
    opening, content = two_products(x, rows, count, first, first + pair_stride, stride, depth, DEPTH)
    # Rounded as the plain layer leaves them.
    opening, content = opening.to(out.dtype.element_ty).to(tl.float32), content.to(out.dtype.element_ty).to(tl.float32)
    share, steepness = gelu_share(opening)
    tl.store(out + at, opening * share * content, inside)
    if slopes is not None:
        tl.store(slopes + at, share * (1 + opening * steepness) * content, inside)
        tl.store(slopes + count * width + at, opening * share, inside)


@triton.jit
def gelu_share(x):
    """The share of `x` that GELU's approximation by tanh lets through, and the slope of its logarithm."""
    linear, cubic = 1.5957691216, 0.0713548163
    share = tl.sigmoid(x * (linear + cubic * x * x))
    return share, (1 - share) * (linear + 3 * cubic * x * x)


class Norm(NamedTuple):
    """An RMS norm, whose result is multiplied by `offset + scale` before `shift` is added."""

    epsilon: float
    scale: Tensor
    offset: float = 0.0
    shift: Tensor | None = None


def add_and_norm(x: Tensor, parts: Tensor | None, norm: Norm, gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`x + gate * sum(parts)` for `x` [B, U, width], and the rows of its norm.

    The gate, the scale and the shift are broadcast to `x`, and must have the same strides.
    """
    (size, length, width), splits = x.shape, 0 if parts is None else len(parts)
    total, normed, strides = torch.empty_like(x), x.new_empty(size * length, width), norm.scale.expand_as(x).stride()
    _add_and_norm[size, length](
        x, parts, gate, *norm, total, normed, *strides[:2], splits, width, triton.next_power_of_2(width), **EARLY
    )
    return total, normed


@triton.jit
def _add_and_norm(
    x, parts, gate, epsilon, scale, offset, shift, total, normed, sample_stride, token_stride,
    splits: tl.constexpr, width: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    dims, count = tl.arange(0, WIDTH), tl.num_programs(0) * tl.num_programs(1)
    at, inside = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * width + dims, dims < width
    own = tl.program_id(0) * sample_stride + tl.program_id(1) * token_stride + dims
    wait()
    factor = offset + tl.load(scale + own, inside).to(tl.float32)
    term = 0.0 if shift is None else tl.load(shift + own, inside).to(tl.float32)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if splits:
        branch = sum_of(parts + at, inside, count * width, splits)
        row += branch if gate is None else branch * tl.load(gate + own, inside, 0.0)
    tl.store(total + at, row, inside)
    tl.store(normed + at, row * tl.rsqrt(tl.sum(row * row) / width + epsilon) * factor + term, inside)


@triton.jit
def sum_of(parts, inside, stride, splits: tl.constexpr):
    total = tl.load(parts, inside, 0.0).to(tl.float32)
    for part in tl.static_range(1, splits):
        total += tl.load(parts + part * stride, inside, 0.0)
    return total
