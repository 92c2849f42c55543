"""The sampler's products, for a Hopper card, whose copy engine reads the blocks.

Each core takes one block, which starts while the kernel before it ends. A product that is too large for that goes to
cuBLAS, or with a gate and a prompt's many rows to a second kernel. All sum in the same order, so a row's bits do not
depend on which of them its batch takes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trainers.backends.on_torch.few_rows import EARLY, launch_next, prefetch, spans, wait

_CORES, _BLOCK_BYTES = 132, 220 * 1024  # of the card, and of a core's shared memory
_COLUMNS = (32, 64, 80, 96, 128, 144, 160, 192, 256, 272, 288)  # of a block: one power of two, or two
_MANY_ROWS = 2048  # from which each core has enough tiles to be busy until the end
_BAND = 16  # tiles of rows that go through all weights together, and stay in the card's cache meanwhile


class _Block(NamedTuple):
    """Its columns are the weights' rows. The copy engine is slow to fill in `rows` that the input lacks."""

    rows: int
    columns: int


def product(x: Tensor, weight: Tensor, *ahead: Tensor) -> Tensor:
    """The parts [splits, rows, width] whose sum is `x @ weight.T`. The splits do not depend on the rows.

    At its end, the card's cache fetches the weights that are `ahead`.
    """
    width, depth = weight.shape
    most = min(depth // 768, 8192 // width)  # more would make a block's work too short, or the blocks too many
    splits = max((count for count in range(1, most + 1) if depth % (128 * count) == 0), default=1)
    if block := _block_for(len(x), width, splits):
        return _parts(x, weight[None], splits, block, ahead)
    return x.unflatten(1, (splits, -1)).swapaxes(0, 1) @ weight.T.unflatten(0, (splits, -1))


def gated(x: Tensor, weight: Tensor, *ahead: Tensor) -> Tensor:
    """The SiLU of the first half of `x @ weight.T`, times its second half."""
    if block := _block_for(len(x), len(weight), 1):
        return _parts(x, weight.unflatten(0, (2, -1)), 1, block, ahead)[0]
    out = x.new_empty(len(x), width := len(weight) // 2)
    if len(x) < _MANY_ROWS:
        _gate[len(x), triton.cdiv(width, 2048)](F.linear(x, weight), out, width, 2048, **EARLY)
        return out
    side, step = 256 // x.itemsize, 128 // x.itemsize
    tiles = (x, [side, step]), (weight.unflatten(0, (2, -1)), [2, side, step]), (out, [side, side])
    _multiply_and_gate[(_CORES,)](
        *(TensorDescriptor.from_tensor(*own) for own in tiles), len(x), width, x.shape[1], side, step, _BAND,
        num_stages=4, num_warps=8,
    )  # fmt: skip
    return out


def _block_for(count: int, width: int, splits: int) -> _Block | None:
    """The block that reads least, among those that leave none waiting for a core."""

    def fits(block: _Block) -> bool:
        return math.ceil(count / block.rows) * math.ceil(width / block.columns) * splits <= _CORES

    enough = max(16, triton.next_power_of_2(count))
    blocks = (_Block(min(rows, enough), columns) for rows in (64, 128) for columns in _COLUMNS)
    return min(filter(fits, blocks), key=sum, default=None)


def _parts(x: Tensor, weights: Tensor, splits: int, block: _Block, ahead: Sequence[Tensor]) -> Tensor:
    (pair, width, depth), rows, columns = weights.shape, block.rows, block.columns // len(weights)
    step_bytes = 256 if _BLOCK_BYTES // (256 * sum(block)) >= 3 else 128  # so that three reads overlap at least
    step, stages = step_bytes // x.itemsize, min(4, _BLOCK_BYTES // (step_bytes * sum(block)))
    first = 2 ** (columns.bit_length() - 1)
    more, parts = columns - first, x.new_empty(splits, len(x), width)
    pieces = (TensorDescriptor.from_tensor(weights, [pair, own, step]) if own else None for own in (first, more))
    _multiply[triton.cdiv(len(x), rows), triton.cdiv(width, columns), splits](
        TensorDescriptor.from_tensor(x, [rows, step]), *pieces, parts, spans(*ahead), len(x), width, depth // splits,
        pair, rows, first, more, step, num_stages=stages, num_warps=8 if math.prod(block) >= 128 * 128 else 4, **EARLY,
    )  # fmt: skip
    return parts


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x, weights, more_weights, parts, ahead, count, width: tl.constexpr, span: tl.constexpr, pair: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, MORE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tensor's sides must be powers of two, so a block has `COLUMNS` and some `MORE`."""
    row, column, part = tl.program_id(0) * ROWS, tl.program_id(1) * (COLUMNS + MORE), tl.program_id(2)
    total = tl.zeros([ROWS, pair * COLUMNS], tl.float32)
    if MORE:
        more = tl.zeros([ROWS, pair * MORE], tl.float32)
    wait()
    if pair == 1:  # what follows it is too small to crowd it
        launch_next()
    for start in range(0, span, STEP):
        own = x.load([row, part * span + start])
        total = _added(total, own, weights.load([0, column, part * span + start]))
        if MORE:
            more = _added(more, own, more_weights.load([0, column + COLUMNS, part * span + start]))
    prefetch(ahead)
    rows = row + tl.arange(0, ROWS)[:, None]
    starts = parts + (part * count + rows) * width
    _store(total, starts, rows < count, column, width, pair)
    if MORE:
        _store(more, starts, rows < count, column + COLUMNS, width, pair)


@triton.jit(do_not_specialize=["count"])
def _multiply_and_gate(
    x, weights, out, count, width: tl.constexpr, depth: tl.constexpr,
    SIDE: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(count, SIDE), width // SIDE
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        first, place = tile // (BAND * across) * BAND, tile % (BAND * across)
        height, total = tl.minimum(BAND, down - first), tl.zeros([SIDE, 2 * SIDE], tl.float32)
        row, column = (first + place % height) * SIDE, place // height * SIDE
        for start in range(0, depth, STEP):
            total = _added(total, x.load([row, start]), weights.load([0, column, start]))
        out.store([row, column], _opened(*_halves(total.to(out.dtype))).to(out.dtype))


@triton.jit
def _halves(pairs):
    return pairs.reshape(pairs.shape[0], 2, pairs.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _added(total, x, piece):
    return tl.dot(x, piece.reshape(total.shape[1], x.shape[1]).T, total, input_precision="ieee")


@triton.jit
def _store(total, starts, is_row, column, width: tl.constexpr, pair: tl.constexpr):
    out = total.to(starts.dtype.element_ty)
    if pair == 2:
        out = _opened(*_halves(out)).to(starts.dtype.element_ty)
    columns = column + tl.arange(0, out.shape[1])[None, :]
    tl.store(starts + columns, out, is_row & (columns < width))


@triton.jit
def _gate(both, out, width: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = both + 2 * row * width + columns, columns < width
    wait()
    tl.store(out + row * width + columns, _opened(tl.load(at, inside), tl.load(at + width, inside)), inside)


@triton.jit
def _opened(opening, content):
    opening = opening.to(tl.float32)
    return opening * tl.sigmoid(opening) * content
