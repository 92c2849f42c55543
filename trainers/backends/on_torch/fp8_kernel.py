"""FP8 on a Hopper card: a product that adds to a float32 sum, and a gated GELU that rounds its results."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trainers.backends.on_torch.few_rows import sigmoid_of

_ROWS, _COLUMNS, _DEPTH = 256, 128, 128


def add_product(total: Tensor, x: Tensor, x_scales: Tensor, dy: Tensor, dy_scales: Tensor) -> None:
    """`total += (x * x_scales).T @ (dy * dy_scales)`, for scales by column and widths that are multiples of 256.

    Torch's own product cannot add, and that pass would cost more than FP8 gains.
    """
    (height, width), depth = total.shape, triton.cdiv(len(x), _DEPTH) * _DEPTH
    operands = (
        TensorDescriptor.from_tensor(_transposed(own.contiguous(), depth), [side, _DEPTH])
        for own, side in ((x, _ROWS), (dy, _COLUMNS))
    )
    _add_product[(height // _ROWS * (width // _COLUMNS),)](
        *operands, x_scales, dy_scales, total, depth, height, width, _ROWS, _COLUMNS, _DEPTH, num_stages=4, num_warps=8
    )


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
    x, dy, x_scales, dy_scales, total, depth, height: tl.constexpr, width: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, down, across = tl.program_id(0), height // ROWS, width // COLUMNS
    # Neighbours share their part of the larger operand, so that it is read once.
    top, left = (tile % down, tile // down) if height < width else (tile // across, tile % across)
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, depth, DEPTH):
        product = tl.dot(x.load([top * ROWS, start]), dy.load([left * COLUMNS, start]).T, product)
    rows, columns = top * ROWS + tl.arange(0, ROWS)[:, None], left * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    product *= tl.load(x_scales + rows) * tl.load(dy_scales + columns)
    # No block waits for the old value. Each value gets one addition, so results repeat to the bit.
    tl.atomic_add(total + rows * width + columns, product, sem="relaxed")


def gate(matrices: list[Tensor], factors: list[Tensor], values: list[Tensor], scales: list[Tensor]) -> None:
    """Write `gelu(opening) * content` to the `values`, rounded by row.

    The `matrices` are those two, each without its rows' `factors`. With the result's gradient as a third, their two
    gradients follow the result.
    """
    count, width = matrices[0].shape
    _gate[(count,)](*map(tuple, (matrices, factors, values, scales)), width, num_warps=16)


@triton.jit
def _gate(matrices, factors, values, scales, width: tl.constexpr):
    row = tl.program_id(0)
    at = row.to(tl.int64) * width + tl.arange(0, width)
    opening = tl.load(matrices[0] + at).to(tl.float32) * tl.load(factors[0] + row)
    content = tl.load(matrices[1] + at).to(tl.float32) * tl.load(factors[1] + row)
    share, steepness = sigmoid_of(opening, True)
    if len(matrices) == 3:
        error = tl.load(matrices[2] + at).to(tl.float32) * tl.load(factors[2] + row) * share
        _store_rounded(error * (1 + opening * steepness) * content, values[1] + at, scales[1] + row)
        _store_rounded(error * opening, values[2] + at, scales[2] + row)
    _store_rounded(opening * share * content, values[0] + at, scales[0] + row)


@triton.jit
def _store_rounded(row, values, scale):
    # Sizes are ordered as their bits are, and this way a NaN is the largest.
    power = tl.max(row.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    own = tl.maximum(power, 2.0**-100) / 128
    tl.store(values, (row * (1 / own)).to(values.dtype.element_ty))
    tl.store(scale, own)
