"""Norms as formulas. On a Hopper card, the backward pass of one that starts a residual branch is a single kernel."""

from typing import Any

import torch
from torch import Tensor

from trainers.backends.on_torch.compiler import is_compiling_for_hopper

_BLOCKS = 528  # four for each core


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Llama's norm."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + epsilon) * scale).to(x.dtype)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """For the compiler, whose own variance divides at each value."""
    wide = x.float()
    return (rms_norm(wide - wide.mean(dim=-1, keepdim=True), scale, epsilon) + bias).to(x.dtype)


def has_kernel(x: Tensor) -> bool:
    return torch.is_grad_enabled() and is_compiling_for_hopper(x)


def forked(x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, readers: int) -> tuple[Tensor, ...]:
    """`x` for the residual path, and its norm for each of so many `readers`. The kernel adds up their gradients."""
    return _Fork.apply(x, scale, bias, epsilon, readers)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, readers: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, scale)
        ctx.epsilon, ctx.has_bias = epsilon, bias is not None
        y = rms_norm(x, scale, epsilon) if bias is None else layer_norm(x, scale, bias, epsilon)
        return x.view_as(x), *(y.view_as(y) for _ in range(readers))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, passed, *errors = (own.contiguous() for own in (*ctx.saved_tensors, *gradients))
        gradient, sums = _pull_back(x, scale, passed, errors, ctx.epsilon, ctx.has_bias)
        sums = sums.sum(dim=0)
        return gradient, sums[0], sums[1] if ctx.has_bias else None, None, None


@torch.library.custom_op("trainbook::pull_back_norm", mutates_args=())
def _pull_back(
    x: Tensor, scale: Tensor, passed: Tensor, errors: list[Tensor], epsilon: float, has_bias: bool
) -> tuple[Tensor, Tensor]:
    from trainers.backends.on_torch.norm_kernel import pull_back

    pull_back(x, scale, passed, errors, epsilon, *(out := _room_for(x, scale, passed, errors, epsilon, has_bias)))
    return out


@_pull_back.register_fake
def _room_for(x: Tensor, scale: Tensor, _passed: Any, _errors: Any, _: Any, has_bias: bool) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), scale.new_empty(_BLOCKS, 1 + has_bias, len(scale))
