"""Clipping, AdamW, the moving average and clearing the gradient sum, in one pass over memory where Torch takes four."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from registry.schema import AdamW

_BLOCK = 1024


def factors(settings: AdamW, count: int, learning_rate: float, scale: float) -> np.ndarray:
    """The numbers that change from step to step. The kernel reads them from memory, so a CUDA graph can replay it."""
    decay, step_size = 1 - learning_rate * settings.weight_decay, learning_rate / (1 - settings.b1**count)
    return np.array([scale, decay, step_size, (1 - settings.b2**count) ** -0.5], np.float32)


def with_marks(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add a mark for each block, which says that its last update has changed nothing."""
    blocks = triton.cdiv(parts["gradient"].numel(), _BLOCK)
    return {**parts, "at_rest": parts["gradient"].new_zeros(blocks, dtype=torch.int8)}


def update(
    slices: Sequence[Mapping[str, Tensor]], settings: AdamW, ema_decay: float | None, factors: Tensor
) -> tuple[()]:
    """Update slices `with_marks` in place, and clear their gradient sums."""
    for parts in slices:
        _update[parts["at_rest"].shape](
            *map(parts.get, ("params", "low_bits", "gradient", "adam_mu", "adam_nu", "ema", "at_rest")),
            parts["gradient"].numel(),
            factors,
            1.0 - settings.b1,
            float(settings.b2),
            1.0 - settings.b2,
            float(settings.eps),
            1.0 - (ema_decay or 0),
            BLOCK=_BLOCK,
        )
    return ()


@triton.jit
def _update(
    weights,
    low_bits,
    gradients,
    mus,
    nus,
    emas,
    at_rest,
    size,
    factors,
    mu_share,
    b2,
    nu_share,
    eps,
    ema_share,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    scale, decay = tl.load(factors), tl.load(factors + 1)
    step_size, nu_correction = tl.load(factors + 2), tl.load(factors + 3)
    summed = tl.load(gradients + at, inside, 0.0)
    # Most of the embedding, a sixth of the model, never has a gradient. Its state then need not be read.
    if (tl.load(at_rest + tl.program_id(0)) != 0) & (decay == 1):  # noqa: SIM102  # Triton would compute both sides
        if not _any(summed != 0):
            return
    weight = tl.load(weights + at, inside)
    if low_bits is not None:
        high = weight.to(tl.int16, bitcast=True).to(tl.int32) << 16
        weight = (high + tl.load(low_bits + at, inside).to(tl.int32)).to(tl.float32, bitcast=True)
    gradient = scale * summed
    old_mu, old_nu = tl.load(mus + at, inside), tl.load(nus + at, inside)
    if emas is not None:
        ema = tl.load(emas + at, inside)

    mu = old_mu + mu_share * (gradient - old_mu)
    nu = b2 * old_nu + nu_share * gradient * gradient
    new = decay * weight - step_size * tl.div_rn(mu, nu_correction * tl.sqrt_rn(nu) + eps)
    changes = (summed != 0) | (old_mu != 0) | (nu != old_nu) | (new != weight)
    if emas is not None:
        changes |= ema != new

    moves = _any(changes & inside)
    tl.store(at_rest + tl.program_id(0), not moves)
    if moves:
        tl.store(gradients + at, 0.0, inside)
        tl.store(mus + at, mu, inside)
        tl.store(nus + at, nu, inside)
        if emas is not None:
            tl.store(emas + at, ema + ema_share * (new - ema), inside)
        if low_bits is None:
            tl.store(weights + at, new, inside)
        else:
            bits = new.to(tl.int32, bitcast=True)
            tl.store(weights + at, ((bits + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
            tl.store(low_bits + at, bits.to(tl.int16), inside)


@triton.jit
def _any(conditions):
    return tl.max(conditions.to(tl.int32)) > 0
