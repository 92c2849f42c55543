"""Large products whose operands are rounded to FP8, which Ada and Hopper cards multiply twice as fast.

A weight has one scale, and each row of an input has its own, so no row's result depends on another. A scale is a power
of two that follows from the present values. There is no state. Other devices multiply the same numbers more slowly.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainers.backends.on_torch.compiler import compiled, is_compiling_for_hopper
from trainers.backends.on_torch.weights import add_product, total_of


class Scaled(NamedTuple):
    """A matrix that stands for `values * scales`."""

    values: Tensor
    scales: Tensor

    def widened(self, dtype: torch.dtype) -> Tensor:
        return (self.values.float() * self.scales).to(dtype)


def rounded(matrix: Tensor, *axes: int) -> Scaled:
    """Round to the format e4m3, with one scale along the `axes`. Without its products, a device keeps the type."""
    wide = matrix.contiguous().float()
    scales = _power_below(wide.abs().amax(dim=axes, keepdim=True).clamp(min=2**-100)) / 128  # e4m3 ends at 448
    if _has_products(matrix):
        return Scaled((wide * scales.reciprocal()).to(torch.float8_e4m3fn), scales)
    step = torch.maximum(_power_below(wide) / 8, scales / 512)
    return Scaled(((wide / step).round() * step / scales).to(matrix.dtype), scales)


def _power_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _has_products(matrix: Tensor) -> bool:
    return matrix.is_cuda and torch.cuda.get_device_capability() >= (8, 9)


class Fp8Product(nn.Module):
    """`x @ weight` in FP8, with a pair's members side by side. It rounds the weight at each use, or has it `kept`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.kept: tuple[Scaled, ...] | None = None  # as `_operands` gives them

    def forward(self, x: Tensor) -> Tensor:
        operands = self.kept or _operands(self.weight.detach().to(x.dtype))
        return _Product.apply(x.flatten(0, -2), self.weight, total_of(self.weight), operands).view(*x.shape[:-1], -1)


def keep_rounded(module: nn.Module, compile_mode: str | None, *, backward: bool) -> None:
    """Have the module's FP8 products keep their weights rounded. Call it again whenever trained ones have changed."""
    for own in (own for own in module.modules() if isinstance(own, Fp8Product)):
        if own.kept is None:
            own.kept = _operands(own.weight.detach())[: 1 + backward]
        elif own.weight.requires_grad:
            compiled(_round_again, compile_mode)(*own.kept, own.weight.detach())


def _operands(weight: Tensor) -> tuple[Scaled, Scaled]:
    """The weight for the forward and for the backward pass. The summed axis must come last in memory."""
    values, scale = own = rounded(weight.movedim(-2, 0).flatten(1), 0, 1)
    return Scaled(values.T.contiguous(), scale), own


def _round_again(forward: Scaled, backward: Scaled, weight: Tensor) -> None:
    """In place, as a CUDA graph reads from those addresses."""
    _, new = _operands(weight)
    forward.values.copy_(new.values.T)
    backward.values.copy_(new.values)
    forward.scales.copy_(new.scales)  # both have this one


def times(x: Scaled, weight: Scaled, dtype: torch.dtype) -> Scaled:
    """The product of rounded rows with one of a weight's `_operands`. The rows' scales are left to the next kernel."""
    (rows, scales), (columns, scale) = x, weight
    if _has_products(rows) and all(side % 16 == 0 for side in columns.shape):
        # It wants two scales, and making a 1 would take a kernel.
        y = torch._scaled_mm(rows, columns.T, scale, scale, out_dtype=dtype, use_fast_accum=True)
        return Scaled(y, scales / scale)
    return Scaled(rows.to(dtype) @ weight.widened(dtype).T, scales)


def add_gradient(total: Tensor, x: Tensor | Scaled, dy: Tensor | Scaled) -> None:
    """Add `x.T @ dy` to a halved weight's sum. The wider of the two comes rounded by row."""
    (first, second), (height, width) = _by_column(x, dy), total.shape[-2:]
    if is_compiling_for_hopper(total) and height % 256 == width % 256 == 0:
        _add_product(total, *first, *second)
        return
    for member, own in enumerate(second.widened(torch.bfloat16).split(width, dim=1)):
        add_product(total, first.widened(torch.bfloat16), own, member if total.ndim == 3 else None)


def _by_column(x: Any, dy: Any) -> tuple[Scaled, Scaled]:
    """The operands of the weight's gradient, which sums over rows, and so needs scales by column.

    The one that is rounded by row keeps its values. The other takes over its scales.
    """
    if isinstance(x, Scaled):
        return _by_column(dy, x)[::-1]
    values, scales = dy
    return rounded((x * scales).to(x.dtype), 0), Scaled(values, scales.new_ones(1, values.shape[1]))


@torch.library.custom_op("trainbook::add_fp8_product", mutates_args=("total",))
def _add_product(total: Tensor, x: Tensor, x_scales: Tensor, dy: Tensor, dy_scales: Tensor) -> None:
    from trainers.backends.on_torch import fp8_kernel

    fp8_kernel.add_product(total, x, x_scales, dy, dy_scales)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, total: Tensor | None, operands: tuple[Scaled, ...]) -> Tensor:
        ctx.save_for_backward(x, weight, *operands[-1])
        ctx.total = total
        return times(rounded(x, 1), operands[0], x.dtype).widened(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, *operand), rows, gradient = ctx.saved_tensors, rounded(dy, 1), None
        if weight.requires_grad:
            sides = (rounded(x, 1), dy) if x.shape[1] > dy.shape[1] else (x, rows)
            if ctx.total is None:
                first, second = (own.widened(x.dtype) for own in _by_column(*sides))
                gradient = (first.T @ second).view(weight.movedim(-2, 0).shape).movedim(0, -2).to(weight.dtype)
            else:
                add_gradient(ctx.total, *sides)
        return times(rows, Scaled(*operand), x.dtype).widened(x.dtype), gradient, None, None
