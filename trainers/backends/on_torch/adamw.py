"""AdamW and the moving average in plain Torch, for the devices that have no Triton."""

from torch import Tensor
from torch.optim.adamw import adamw

from registry.schema import AdamW
from trainers.backends.on_torch.weights import halves, joined


def plain_update(
    parts: dict[str, Tensor], settings: AdamW, ema_decay: float | None, count: int, learning_rate: float, scale: float
) -> None:
    """Do what `adamw_kernel.update` does, without Triton."""
    weight = joined(parts["params"], parts["low_bits"]) if "low_bits" in parts else parts["params"]
    adamw(
        [weight],
        [parts["gradient"].mul_(scale)],
        [parts["adam_mu"]],
        [parts["adam_nu"]],
        [],
        [weight.new_full((), count - 1)],
        fused=True,
        amsgrad=False,
        maximize=False,
        lr=learning_rate,
        beta1=settings.b1,
        beta2=settings.b2,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
    )
    parts["gradient"].zero_()
    if ema_decay is not None:
        parts["ema"].lerp_(weight, 1 - ema_decay)
    if "low_bits" in parts:
        for group, half in zip(("params", "low_bits"), halves(weight), strict=True):
            parts[group].copy_(half)
