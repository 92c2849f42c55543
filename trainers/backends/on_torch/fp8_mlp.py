"""A gated MLP in FP8 on a Hopper card. Two `Fp8Product`s and a GELU are its plain twin.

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
    return is_compiling_for_hopper(x) and down.kept is not None and down.weight.shape[0] in _WIDTHS


def gated_mlp(x: Tensor, gate_up: Fp8Product, down: Fp8Product) -> Tensor:
    """Weights that are kept rounded are halved too, so those that train have a `total`."""
    totals = total_of(gate_up.weight), total_of(down.weight)
    return _Mlp.apply(x.flatten(0, -2), down.weight, gate_up.kept, down.kept, totals).view_as(x)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gate_up: Any, down: Any, totals: Any) -> Tensor:
        pairs = times(rounded(x, 1), gate_up[0], x.dtype)
        ctx.save_for_backward(x, *pairs)
        ctx.gate_up, ctx.down, ctx.totals = gate_up, down, totals
        return times(Scaled(*_gate(*pairs, None, None)), down[0], x.dtype).widened(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *pairs = ctx.saved_tensors
        both = _gate(*pairs, *times(rounded(dy, 1), ctx.down[1], x.dtype))
        opened, error = Scaled(*both[:2]), Scaled(*both[2:])
        if ctx.totals[0] is not None:
            add_gradient(ctx.totals[0], x, error)
            add_gradient(ctx.totals[1], opened, dy)
        return times(error, ctx.gate_up[1], x.dtype).widened(x.dtype), None, None, None, None


@torch.library.custom_op("trainbook::gate_in_fp8", mutates_args=())
def _gate(pairs: Tensor, pair_scales: Tensor, error: Tensor | None, error_scales: Tensor | None) -> list[Tensor]:
    from trainers.backends.on_torch.fp8_kernel import gate

    gate(pairs, pair_scales, error, error_scales, out := _room_for(pairs, pair_scales, error, error_scales))
    return out


@_gate.register_fake
def _room_for(pairs: Tensor, scales: Tensor, error: Tensor | None, _: Tensor | None) -> list[Tensor]:
    count, width = pairs.shape
    widths = [width // 2] if error is None else [width // 2, width]
    values = (pairs.new_empty(count, own, dtype=torch.float8_e4m3fn) for own in widths)
    return [part for own in values for part in (own, torch.empty_like(scales))]
