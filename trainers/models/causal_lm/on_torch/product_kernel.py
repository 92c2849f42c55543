"""The products of a decoding step, for a Hopper card, whose copy engine reads the blocks.

cuBLAS starts only when the kernel before it has ended, which costs a small product more than it gains. Both sum in the
same order, so a row's bits do not depend on which of them its batch takes.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trainers.backends.on_torch.few_rows import EARLY, launch_next, wait

_FEW, _SMALL = 64, 2**30  # rows and multiplications: past both, cuBLAS is faster
_FEW_GATED = 128  # rows, likewise


def product(x: Tensor, weight: Tensor) -> Tensor:
    """The parts [splits, rows, width] whose sum is `x @ weight.T`. The splits do not depend on the rows."""
    width, depth = weight.shape
    most = min(depth // 768, 8192 // width)  # more would make a block's work too short, or the blocks too many
    splits = max((count for count in range(1, most + 1) if depth % (128 * count) == 0), default=1)
    if len(x) > _FEW and len(x) * weight.numel() > _SMALL:
        return x.unflatten(1, (splits, -1)).swapaxes(0, 1) @ weight.T.unflatten(0, (splits, -1))
    return _parts(x, weight[None], splits, rows=128 if len(x) > 128 else 64, columns=64, step_bytes=256, stages=4)


def gated(x: Tensor, weight: Tensor) -> Tensor:
    """The SiLU of the first half of `x @ weight.T`, times its second half."""
    if len(x) <= _FEW_GATED:
        stages = 3 if len(x) > 64 else 5  # so that three blocks share a core
        return _parts(x, weight.unflatten(0, (2, -1)), 1, rows=128, columns=32, step_bytes=128, stages=stages)[0]
    both, out = F.linear(x, weight), x.new_empty(len(x), len(weight) // 2)
    _gate[len(x), triton.cdiv(out.shape[1], 2048)](both, out, out.shape[1], 2048, **EARLY)
    return out


def _parts(x: Tensor, weights: Tensor, splits: int, *, rows: int, columns: int, step_bytes: int, stages: int) -> Tensor:
    """A block has up to so many `rows`, as the copy engine is slow to fill in those that are missing."""
    (pair, width, depth), step = weights.shape, step_bytes // x.itemsize
    parts, rows = x.new_empty(splits, len(x), width), min(rows, max(16, triton.next_power_of_2(len(x))))
    _multiply[triton.cdiv(len(x), rows), width // columns, splits](
        TensorDescriptor.from_tensor(x, [rows, step]), TensorDescriptor.from_tensor(weights, [pair, columns, step]),
        parts, len(x), width, depth // splits, pair, rows, columns, step, num_stages=stages, **EARLY,
    )  # fmt: skip
    return parts


@triton.jit(do_not_specialize=["count"])
def _multiply(
    x, weights, parts, count, width: tl.constexpr, span: tl.constexpr, pair: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row, column, part = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.program_id(2)
    total = tl.zeros([ROWS, pair * COLUMNS], tl.float32)
    wait()
    if pair == 1:  # what follows it is too small to crowd it
        launch_next()
    for start in range(0, span, STEP):
        own, piece = x.load([row, part * span + start]), weights.load([0, column, part * span + start])
        total = tl.dot(own, piece.reshape(pair * COLUMNS, STEP).T, total, input_precision="ieee")
    out = total.to(parts.dtype.element_ty)
    if pair == 2:
        launch_next()
        opening, content = out.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out = _opened(opening, content).to(parts.dtype.element_ty)
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    tl.store(parts + (part * count + rows) * width + columns, out, rows < count)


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
