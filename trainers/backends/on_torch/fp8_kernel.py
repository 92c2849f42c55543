"""FP8 on a Hopper card: a product that adds to a float32 sum, and a gated GELU that rounds its results."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trainers.backends.on_torch.few_rows import ON_A_CARD, gelu_share

_ROWS, _COLUMNS, _DEPTH = 128, 256, 128


def add_product(total: Tensor, x: Tensor, x_scales: Tensor, dy: Tensor, dy_scales: Tensor) -> None:
    """`total += (x * x_scales).T @ (dy * dy_scales)`, for scales by column and widths that are multiples of 256.

    Torch's own product cannot add, and that pass would cost more than FP8 gains.
    """
    height, width, depth = x.shape[1], dy.shape[1], triton.cdiv(len(x), _DEPTH) * _DEPTH
    operands = (
        TensorDescriptor.from_tensor(_transposed(own.contiguous(), depth), [side, _DEPTH])
        for own, side in ((x, _ROWS), (dy, _COLUMNS))
    )
    quarters = TensorDescriptor.from_tensor(total.flatten(0, -2), [_ROWS, _COLUMNS // 4])
    cores = torch.cuda.get_device_properties().multi_processor_count if ON_A_CARD else 3
    _add_product[(cores,)](
        *operands, x_scales, dy_scales, quarters, depth, height, width, total.shape[-1], _ROWS, _COLUMNS, _DEPTH,
        num_stages=4, num_warps=8,
    )  # fmt: skip


def _transposed(matrix: Tensor, length: int) -> Tensor:
    """With zeros up to `length`. The card multiplies FP8 only along the axis that is last in memory."""
    (count, width), out = matrix.shape, matrix.new_empty(matrix.shape[1], length)
    _transpose[width // _DEPTH, length // _DEPTH](matrix.view(torch.uint8), out.view(torch.uint8), count, width, _DEPTH)
    return out


@triton.jit
def _transpose(matrix, out, count, width: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tl.store(
        out + columns * (tl.num_programs(1) * BLOCK) + rows, tl.load(matrix + rows * width + columns, rows < count, 0)
    )


@triton.jit
def _add_product(
    x, dy, x_scales, dy_scales, total, depth, height: tl.constexpr, width: tl.constexpr, member_width: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    down, across = height // ROWS, width // COLUMNS
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Neighbours share their part of the larger operand, so that it is read once.
        top, left = (tile % down, tile // down) if height < width else (tile // across, tile % across)
        top, left, product = top * ROWS, left * COLUMNS, tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, depth, DEPTH):
            product = tl.dot(x.load([top, start]), dy.load([left, start]).T, product)
        rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
        first, second = _halves(product * tl.load(x_scales + rows) * tl.load(dy_scales + columns))
        quarters = _halves(first) + _halves(second)  # shared memory has room for one at a time
        for index in tl.static_range(4):  # a pair's members lie side by side in `dy`
            at = [left // member_width * height + top, left % member_width + index * (COLUMNS // 4)]
            if ON_A_CARD:  # nothing waits for the old value. Each gets one addition, so results repeat to the bit
                total.atomic_add(at, quarters[index])
            else:
                total.store(at, total.load(at) + quarters[index])


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


def gate(
    pairs: Tensor, pair_scales: Tensor, error: Tensor | None, error_scales: Tensor | None, out: list[Tensor]
) -> None:
    """Write `gelu(opening) * content` to `out`, rounded by row, as values and scales. `pairs` has the two side by side.

    With the result's gradient as `error`, the pairs' gradient follows.
    """
    inputs, width = (pairs, pair_scales, error, error_scales), pairs.shape[1] // 2
    _gate[(len(pairs),)](*inputs, tuple(out), width, num_warps=16 if error is None else 32)


@triton.jit
def _gate(pairs, pair_scales, errors, error_scales, out, width: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    at, left, scale = row * width + columns, 2 * row * width + columns, tl.load(pair_scales + row)
    opening, content = scale * tl.load(pairs + left), scale * tl.load(pairs + left + width)
    share, steepness = gelu_share(opening)
    if errors is not None:
        error = tl.load(error_scales + row) * tl.load(errors + at) * share
        first, second = error * (1 + opening * steepness) * content, error * opening
        factor = _choose_scale(_power_below(first), _power_below(second), out[3] + row)
        tl.store(out[2] + left, first * factor)
        tl.store(out[2] + left + width, second * factor)
    opened = opening * share * content
    tl.store(out[0] + at, opened * _choose_scale(_power_below(opened), 0, out[1] + row))


@triton.jit
def _power_below(x):
    """As bits, which have the order of the numbers. Unlike a float's maximum, theirs keeps a NaN, as infinity."""
    return x.to(tl.int32, bitcast=True) & 0x7F800000


@triton.jit
def _choose_scale(powers, more_powers, scale):
    """Store the scale that `fp8.rounded` would take, and give its reciprocal."""
    own = tl.maximum(tl.max(tl.maximum(powers, more_powers)).to(tl.float32, bitcast=True), 2.0**-100) / 128
    tl.store(scale, own)
    return 1 / own
