"""A gated MLP in FP8 on a Hopper card. Three `Fp8Product`s and a GELU are its plain twin.

A row's scale follows from all of its values. The compiler would compute those twice, and our kernel holds on to them.
"""

from typing import Any

import torch
from torch import Tensor

from trainers.backends.on_torch.compiler import is_compiling_for_hopper
from trainers.backends.on_torch.fp8 import Fp8Product, Scaled, add_gradient, rounded, times
from trainers.backends.on_torch.weights import total_of

_WIDTHS = (4096, 16384)  # powers of two that fit a core's registers


def is_possible(x: Tensor, down: Fp8Product) -> bool:
    return is_compiling_for_hopper(x) and bool(down.kept) and len(down.weight) in _WIDTHS


def gated_mlp(x: Tensor, gate_up: Fp8Product, down: Fp8Product) -> Tensor:
    """Weights that are kept rounded are halved too, so those that train have a `total`."""
    operands = gate_up.kept[0], gate_up.kept[1], down.kept[None]
    totals = total_of(gate_up.weight), total_of(down.weight)
    return _Mlp.apply(x.flatten(0, -2), down.weight, operands, totals).view_as(x)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, operands: Any, totals: Any) -> Tensor:
        rows, (*pair, down) = rounded(x, 1), operands
        opening, content = (times(rows, own[0], x.dtype) for own in pair)
        ctx.save_for_backward(x, *opening, *content)
        ctx.operands, ctx.totals = operands, totals
        return times(_gated(opening, content)[0], down[0], x.dtype).widened(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, *kept), (*pair, down), (pair_total, down_total) = ctx.saved_tensors, ctx.operands, ctx.totals
        opened, *errors = _gated(Scaled(*kept[:2]), Scaled(*kept[2:]), times(rounded(dy, 1), down[1], x.dtype))
        if down_total is not None:
            add_gradient(down_total, None, opened, dy)
            for member, error in enumerate(errors):
                add_gradient(pair_total, member, x, error)
        first, second = (
            times(error, own[1], x.dtype).widened(x.dtype) for error, own in zip(errors, pair, strict=True)
        )
        return first + second, None, None, None


def _gated(*inputs: Scaled) -> list[Scaled]:
    values, scales = _gate([own.values for own in inputs], [own.scales for own in inputs])
    return [Scaled(*own) for own in zip(values, scales, strict=True)]


@torch.library.custom_op("trainbook::gate_in_fp8", mutates_args=())
def _gate(matrices: list[Tensor], factors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    from trainers.backends.on_torch.fp8_kernel import gate

    gate(matrices, factors, *(results := _room_for(matrices, factors)))
    return results


@_gate.register_fake
def _room_for(matrices: list[Tensor], factors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    count = 3 if len(matrices) == 3 else 1
    values = [torch.empty_like(own, dtype=torch.float8_e4m3fn) for own in matrices[:count]]
    return values, [torch.empty_like(own) for own in factors[:count]]
