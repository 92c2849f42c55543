"""Adds an FP8 product to a float32 sum on a Hopper card. Torch's own product cannot add, and that pass would cost more
than FP8 gains.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_ROWS, _COLUMNS, _DEPTH = 256, 128, 128


def add_product(total: Tensor, x: Tensor, x_scales: Tensor, dy: Tensor, dy_scales: Tensor) -> None:
    """`total += (x * x_scales).T @ (dy * dy_scales)`, for scales by column and widths that are multiples of 256."""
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
