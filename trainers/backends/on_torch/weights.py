"""A weight as the model reads it.

Most are plain parameters, cast where they are used. A halved one (see `Blueprint.halved`) is bfloat16, so its `.grad`
would be too. In such a model each weight has a float32 `total`, to which each use adds its gradient in place: within
the kernel that computes it, and not in a pass of its own.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.core.leaves import Scope

Weights = Scope[nn.Parameter]


def halves(whole: Tensor) -> tuple[Tensor, Tensor]:
    """Split float32 weights into the nearest bfloat16 and the low 16 bits."""
    bits = whole.view(torch.int32)
    return (bits + 0x8000).bitwise_right_shift_(16).short().view(torch.bfloat16), bits.short()


def joined(rounded: Tensor, low_bits: Tensor) -> Tensor:
    return rounded.view(torch.int16).int().bitwise_left_shift_(16).add_(low_bits).view(torch.float32)


def free_memory(tensors: Iterable[Tensor]) -> None:
    """Give back the tensors' memory but keep the tensors, to which parameters and the optimizer refer."""
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)


def claim_memory(tensors: Iterable[Tensor]) -> None:
    """Undo `free_memory`. The values are arbitrary."""
    for tensor in tensors:
        tensor.untyped_storage().resize_(tensor.numel() * tensor.element_size())


def like(x: Tensor, weight: Tensor, member: int | None = None) -> Tensor:
    """The weight in the type of `x`. A `member` is a place along its first axis."""
    if (total := total_of(weight)) is not None:
        weight = _Read.apply(weight, total)
    return part(weight, member).to(x.dtype)


def product(
    x: Tensor,
    weight: Tensor,
    axes: int,
    member: int | None = None,
    bias: Tensor | None = None,
    *,
    bias_apart: bool = False,
) -> Tensor:
    """The product of `x` with a weight, over the last `axes` axes of `x`. A `bias_apart` is left to the next kernel."""
    rows, shape = x.flatten(-axes).flatten(0, -2), part(weight, member).shape[axes:]
    bias = None if bias is None else like(x, bias).flatten()
    if weight.dtype == torch.bfloat16 and (total := total_of(weight)) is not None:
        y = _Product.apply(rows, weight, bias, total, member, bias_apart)
    else:
        y = _linear(rows, like(x, weight, member).reshape(rows.shape[1], -1), bias, bias_apart)
    return y.view(*x.shape[:-axes], *shape)


def _linear(rows: Tensor, matrix: Tensor, bias: Tensor | None, bias_apart: bool) -> Tensor:
    return rows @ matrix + bias if bias_apart and bias is not None else F.linear(rows, matrix.T, bias)


def rows_of(table: Tensor, indices: Tensor) -> Tensor:
    """An embedding's rows. Its gradient goes to those rows alone, where FSDP does not want a whole one."""
    if torch.is_grad_enabled() and table.requires_grad and table.grad is not None:
        return _Rows.apply(table, indices)
    return F.embedding(indices, table)


def total_of(weight: Tensor) -> Tensor | None:
    return getattr(weight, "total", None) if torch.is_grad_enabled() else None


def part(tensor: Tensor, member: int | None) -> Tensor:
    return tensor if member is None else tensor[member]


@torch.library.custom_op("trainbook::add_product", mutates_args=("total",))
def add_product(total: Tensor, rows: Tensor, dy: Tensor, member: int | None) -> None:
    """Add a product's gradient to the float32 sum, as cuBLAS writes it.

    The compiler would make that a pass of its own.
    """
    matrix = part(total, member).view(rows.shape[1], -1)
    if total.is_cuda and torch.cuda.get_device_capability(total.device) >= (8, 0):  # older cards cannot mix the types
        torch.addmm(matrix, rows.T, dy, torch.float32, out=matrix)
    else:
        matrix.addmm_(rows.T.float(), dy.float())


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor, member: int | None, bias_apart: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.total, ctx.member, ctx.has_bias = total, member, bias is not None
        return _linear(rows, part(weight, member).view(rows.shape[1], -1), bias, bias_apart)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        add_product(ctx.total, rows, dy, ctx.member)
        dx = dy @ part(weight, ctx.member).view(rows.shape[1], -1).T
        # The sum comes last, so that the compiler reads `dy` and does not compute it again.
        return dx, None, dy.sum(dim=0) if ctx.has_bias else None, None, None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: Tensor) -> Tensor:
        ctx.total = total
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.total.add_(gradient)
        return None, None


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor) -> Tensor:
        ctx.total, ctx.indices = table.grad, indices
        return F.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.total.index_add_(0, ctx.indices.flatten(), gradient.flatten(0, -2))
        return None, None
