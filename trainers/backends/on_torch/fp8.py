"""Large products whose operands are rounded to FP8, which Ada and Hopper cards multiply twice as fast.

A weight has one scale, and each row of an input has its own, so no row's result depends on another. A scale is a power
of two that follows from the present values. There is no state. Other devices multiply the same numbers more slowly.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainers.backends.on_torch.compiler import compiled, is_compiling_for_hopper
from trainers.backends.on_torch.weights import add_product, part, total_of


class Rounded(NamedTuple):
    """A matrix that stands for `values * scales`."""

    values: Tensor
    scales: Tensor

    def widened(self, dtype: torch.dtype) -> Tensor:
        return (self.values.float() * self.scales).to(dtype)


def rounded(matrix: Tensor, *axes: int) -> Rounded:
    """Round to the format e4m3, with one scale along the `axes`. Without its products, a device keeps the type."""
    wide = matrix.float()
    scales = _power_below(wide.abs().amax(dim=axes, keepdim=True).clamp(min=2**-100)) / 128  # e4m3 ends at 448
    if _has_products(matrix):
        return Rounded((wide * scales.reciprocal()).to(torch.float8_e4m3fn), scales)
    step = torch.maximum(_power_below(wide) / 8, scales / 512)
    return Rounded(((wide / step).round() * step / scales).to(matrix.dtype), scales)


def _power_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _has_products(matrix: Tensor) -> bool:
    return matrix.is_cuda and torch.cuda.get_device_capability() >= (8, 9)


class Fp8Product(nn.Module):
    """`x @ weight` in FP8, for a matrix or a `member` of a pair. It rounds the weight at each use, or has it `kept`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.kept: dict[int | None, tuple[Rounded, ...]] = {}  # by member, as `_operands` gives them

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        operands = self.kept.get(member) or _operands(part(self.weight.detach(), member).to(x.dtype))
        y = _Product.apply(x.flatten(0, -2), self.weight, total_of(self.weight), member, operands)
        return y.view(*x.shape[:-1], -1)


def keep_rounded(module: nn.Module, compile_mode: str | None, *, backward: bool) -> None:
    """Have the module's FP8 products keep their weights rounded. Call it again whenever trained ones have changed."""
    for own in (own for own in module.modules() if isinstance(own, Fp8Product)):
        for member in (None,) if own.weight.ndim == 2 else (0, 1):
            matrix = part(own.weight.detach(), member)
            if member not in own.kept:
                own.kept[member] = _operands(matrix)[: 1 + backward]
            elif own.weight.requires_grad:
                compiled(_round_again, compile_mode)(own.kept[member], matrix)


def _operands(weight: Tensor) -> tuple[Rounded, Rounded]:
    """The weight for the forward and for the backward pass. The summed axis must come last in memory."""
    values, scale = own = rounded(weight, 0, 1)
    return Rounded(values.T.contiguous(), scale), own


def _round_again(kept: tuple[Rounded, ...], weight: Tensor) -> None:
    """In place, as a CUDA graph reads from those addresses."""
    (forward, backward), new = kept, rounded(weight, 0, 1)
    forward.values.copy_(new.values.T)
    backward.values.copy_(new.values)
    forward.scales.copy_(new.scales)  # both have this one


def _times(x: Tensor, weight: Rounded) -> Tensor:
    (rows, scales), (columns, scale) = rounded(x.contiguous(), 1), weight
    if _has_products(x) and all(side % 16 == 0 for side in columns.shape):
        # It wants two scales, and making a 1 would take a kernel.
        y = torch._scaled_mm(rows, columns.T, scale, scale, out_dtype=x.dtype, use_fast_accum=True) * scale.reciprocal()
    else:
        y = rows.to(x.dtype) @ weight.widened(x.dtype).T
    return (y * scales).to(x.dtype)


def _for_the_weight(x: Tensor, dy: Tensor) -> tuple[Rounded, Rounded]:
    """The operands of the weight's gradient, which sums over rows, and so needs scales by column.

    The wider one is rounded by row, as for the other products. The narrower one takes over its scales.
    """
    if x.shape[1] > dy.shape[1]:
        return _for_the_weight(dy, x)[::-1]
    values, scales = rounded(dy, 1)
    return rounded((x * scales).to(x.dtype), 0), Rounded(values, scales.new_ones(1, dy.shape[1]))


@torch.library.custom_op("trainbook::add_fp8_product", mutates_args=("total",))
def _add_product(total: Tensor, x: Tensor, x_scales: Tensor, dy: Tensor, dy_scales: Tensor, member: int | None) -> None:
    from trainers.backends.on_torch import fp8_kernel

    fp8_kernel.add_product(part(total, member), x, x_scales, dy, dy_scales)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, total: Tensor | None, member: int | None, operands: tuple[Rounded, ...]
    ) -> Tensor:
        ctx.save_for_backward(x, weight, *operands[-1])
        ctx.total, ctx.member = total, member
        return _times(x, operands[0])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, *operand), gradient = ctx.saved_tensors, None
        if weight.requires_grad:
            first, second = _for_the_weight(x, dy)
            if ctx.total is None:
                gradient = torch.zeros_like(weight)
                part(gradient, ctx.member).copy_(first.widened(x.dtype).T @ second.widened(x.dtype))
            elif is_compiling_for_hopper(x) and x.shape[1] % 256 == dy.shape[1] % 256 == 0:
                _add_product(ctx.total, *first, *second, ctx.member)
            else:
                add_product(ctx.total, first.widened(x.dtype), second.widened(x.dtype), ctx.member)
        return _times(dy, Rounded(*operand)), gradient, None, None, None
