"""AdamW and the moving average: by our kernel where Torch compiles, and elsewhere by Torch's own."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from registry.schema import AdamW
from trainers.backends.on_torch.compiler import can_compile
from trainers.backends.on_torch.replay import Replayed
from trainers.backends.on_torch.weights import halves, joined

Parts = Mapping[str, Tensor]
"""The tensors of one slice, by group."""


def update_of(
    slices: Sequence[Parts], settings: AdamW, ema_decay: float | None, compile_mode: str | None, *, records: bool
) -> Callable[[int, float, float], object]:
    """A function `(count, learning_rate, scale)` that updates the slices. If it `records`, that is one launch."""
    if not can_compile(compile_mode):
        return functools.partial(plain_update, slices, settings, ema_decay)
    from trainers.backends.on_torch import adamw_kernel

    marked = list(map(adamw_kernel.with_marks, slices))
    update = Replayed(functools.partial(adamw_kernel.update, marked, settings, ema_decay), records=records)
    return lambda *step: update(adamw_kernel.factors(settings, *step))


def plain_update(
    slices: Sequence[Parts], settings: AdamW, ema_decay: float | None, count: int, learning_rate: float, scale: float
) -> None:
    """Do what `adamw_kernel.update` does, without Triton. `count` is the number of steps, this one included."""

    def update(together: Sequence[Parts], weights: list[Tensor]) -> None:
        gradients, mus, nus = ([parts[group] for parts in together] for group in ("gradient", "adam_mu", "adam_nu"))
        torch._foreach_mul_(gradients, scale)
        adamw(
            weights,
            gradients,
            mus,
            nus,
            [],
            list(weights[0].new_full((len(weights),), count - 1)),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=learning_rate,
            beta1=settings.b1,
            beta2=settings.b2,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )
        torch._foreach_zero_(gradients)
        if ema_decay is not None:
            torch._foreach_lerp_([parts["ema"] for parts in together], weights, 1 - ema_decay)

    if whole := [parts for parts in slices if "low_bits" not in parts]:
        update(whole, [parts["params"] for parts in whole])
    for parts in (parts for parts in slices if "low_bits" in parts):  # one by one, as joining takes memory
        update([parts], [weight := joined(parts["params"], parts["low_bits"])])
        for group, half in zip(("params", "low_bits"), halves(weight), strict=True):
            parts[group].copy_(half)
