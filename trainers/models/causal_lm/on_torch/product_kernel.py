"""The sampler's products, for a Hopper card, whose copy engine reads the blocks.

Each core takes one block, which starts while the kernel before it ends. A product that is too large for that goes to
cuBLAS, or if it is gated to a kernel whose cores take many blocks in turn. All sum in the same order, so a row's bits
do not depend on which of them its batch takes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from trainers.backends.on_torch.few_rows import EARLY, ON_A_CARD, launch_next, prefetch, spans, wait

_CORES, _BLOCK_BYTES = 132, 220 * 1024  # of the card, and of a core's shared memory
_COLUMNS = (32, 64, 80, 96, 128, 144, 160, 192, 256, 288)  # of a block: one power of two, or two
_STEP_BYTES = 128  # of each row, that a block reads at once
_BAND = 16  # blocks of rows that go through all weights together, and stay in the card's cache meanwhile
_LOG2_E = tl.constexpr(math.log2(math.e))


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


def in_reading_order(weight: Tensor) -> Tensor:
    """Lay out a weight for `gated`, so that what all blocks read in one step lies together."""
    step = _STEP_BYTES // weight.itemsize
    return weight.unflatten(1, (-1, step)).swapaxes(0, 1).reshape(-1, len(weight) // 2, step)


def gated(x: Tensor, weight: Tensor, *ahead: Tensor) -> Tensor:
    """The SiLU of the first half of `x @ weight.T`, times its second half. The weight comes `in_reading_order`."""
    _, width, step = weight.shape
    if block := _block_for(len(x), 2 * width, 1):
        return _parts(x, weight, 1, block, ahead)[0]
    out, side = x.new_empty(len(x), width), 2 * step
    blocks = (x, [side, step]), (weight, [2, side, step]), (out, [side, side])
    _gate_in_turn[(_CORES,)](
        *(TensorDescriptor.from_tensor(*own) for own in blocks), len(x), width, x.shape[1], side, step, _BAND,
        num_stages=4, num_warps=8, **EARLY,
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
    """`weights` is one matrix [1, width, depth], or a gate's pair `in_reading_order`."""
    pair, width, depth = 1 if len(weights) == 1 else 2, weights.shape[1], x.shape[1]
    rows, columns, room = block.rows, block.columns // pair, _BLOCK_BYTES // (_STEP_BYTES * sum(block))
    joined, stages = (2, 4) if pair == 1 and room >= 8 else (1, min(6, room))  # long steps, if four of them overlap
    step = joined * _STEP_BYTES // x.itemsize
    first = 2 ** (columns.bit_length() - 1)
    more, parts = columns - first, x.new_empty(splits, len(x), width)
    pieces = (TensorDescriptor.from_tensor(weights, [pair, own, step]) if own else None for own in (first, more))
    _multiply[triton.cdiv(len(x), rows), triton.cdiv(width, columns), splits](
        TensorDescriptor.from_tensor(x, [rows, step]), *pieces, parts, spans(*ahead), len(x), width, depth // splits,
        pair, rows, first, more, step, num_stages=stages, num_warps=8 if math.prod(block) > 128 * 144 else 4, **EARLY,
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
        total = _added(total, own, weights, column, part * span + start)
        if MORE:
            more = _added(more, own, more_weights, column + COLUMNS, part * span + start)
    prefetch(ahead)
    rows = row + tl.arange(0, ROWS)[:, None]
    starts = parts + (part * count + rows) * width
    _store(total, starts, rows < count, column, width, pair)
    if MORE:
        _store(more, starts, rows < count, column + COLUMNS, width, pair)


@triton.jit(do_not_specialize=["count"])
def _gate_in_turn(
    x, weights, out, count, width: tl.constexpr, depth: tl.constexpr,
    SIDE: tl.constexpr, STEP: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(count, SIDE), width // SIDE
    wait()
    for block in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        first, place = block // (BAND * across) * BAND, block % (BAND * across)
        height, total = tl.minimum(BAND, down - first), tl.zeros([SIDE, 2 * SIDE], tl.float32)
        row, column = (first + place % height) * SIDE, place // height * SIDE
        for start in range(0, depth, STEP):
            total = _added(total, x.load([row, start]), weights, column, start)
        out.store([row, column], _opened(total).to(out.dtype))


@triton.jit
def _added(total, x, weights, column, start):
    if weights.block_shape[0] == 1:
        piece = weights.load([0, column, start])
    else:
        piece = weights.load([start // x.shape[1] * 2, column, 0])
    return tl.dot(x, piece.reshape(total.shape[1], x.shape[1]).T, total, input_precision="ieee")


@triton.jit
def _store(total, starts, is_row, column, width: tl.constexpr, pair: tl.constexpr):
    out = _opened(total) if pair == 2 else total
    columns = column + tl.arange(0, out.shape[1])[None, :]
    tl.store(starts + columns, out, is_row & (columns < width))


@triton.jit
def _opened(both):
    opening, content = both.reshape(both.shape[0], 2, both.shape[1] // 2).permute(0, 2, 1).split()
    divisor = 1 + tl.exp2(opening * -_LOG2_E)
    return libdevice.fast_dividef(opening * content, divisor) if ON_A_CARD else opening * content / divisor
