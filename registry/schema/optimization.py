"""The optimizer and the learning-rate schedules."""

import abc
import math
from typing import Literal

import attrs

from registry.schema.fields import FRACTION, NOT_NEGATIVE, POSITIVE, setting, tag
from registry.schema.kinds import Kind, kind, section


@attrs.frozen(kw_only=True)
class AdamW:
    """AdamW, after clipping the gradient by its global norm."""

    type: Literal["adamw"] = tag("adamw")
    b1: float = setting(0.9, "Decay of the gradient's running mean.", FRACTION)
    b2: float = setting(0.95, "Decay of the squared gradient's running mean.", FRACTION)
    eps: float = setting(1e-8, "Added to the denominator of the update.", POSITIVE)
    weight_decay: float = setting(1e-10, "Decoupled decay of every trained weight.", NOT_NEGATIVE)
    clip_gradient_norm: float = setting(1.0, "Larger gradients are scaled down to this norm.", POSITIVE)


@section
class Schedule(Kind, abc.ABC, noun="schedule"):
    """The base of every `lr_schedule` section."""

    @abc.abstractmethod
    def learning_rate(self, step: int) -> float:
        """The learning rate of the update that follows `step` finished steps."""


def _warming_up(peak_lr: float, warmup_steps: int, step: int) -> float:
    return peak_lr * (step + 1) / (warmup_steps + 1)


@kind("cosine")
class CosineSchedule(Schedule):
    """A learning rate with a linear warm-up, then half a cosine down to decay_lr."""

    warmup_steps: int = setting(1_000, "Steps of linear warm-up.", NOT_NEGATIVE)
    peak_lr: float = setting(2.5e-5, "Learning rate at the end of the warm-up.", POSITIVE)
    decay_steps: int = setting(
        30_000, "Step at which decay_lr is reached, warm-up included. It does not follow num_train_steps.", POSITIVE
    )
    decay_lr: float = setting(2.5e-6, "Learning rate from decay_steps on.", NOT_NEGATIVE)

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return _warming_up(self.peak_lr, self.warmup_steps, step)
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        return self.decay_lr + (self.peak_lr - self.decay_lr) * (1 + math.cos(math.pi * progress)) / 2


@kind("rsqrt")
class RsqrtSchedule(Schedule):
    """A learning rate with a linear warm-up, which then decays with the inverse square root of the step."""

    warmup_steps: int = setting(1_000, "Steps of linear warm-up.", NOT_NEGATIVE)
    peak_lr: float = setting(5e-5, "Learning rate at the end of the warm-up.", POSITIVE)
    timescale: float = setting(10_000.0, "Steps after which the rate has fallen by the square root of 2.", POSITIVE)

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return _warming_up(self.peak_lr, self.warmup_steps, step)
        return self.peak_lr / math.sqrt(1 + (step - self.warmup_steps) / self.timescale)


@kind("constant")
class ConstantSchedule(Schedule):
    """A learning rate with a linear warm-up, which then stays at peak_lr."""

    warmup_steps: int = setting(0, "Steps of linear warm-up.", NOT_NEGATIVE)
    peak_lr: float = setting(1e-6, "Learning rate at the end of the warm-up.", POSITIVE)

    def learning_rate(self, step: int) -> float:
        return _warming_up(self.peak_lr, self.warmup_steps, step) if step < self.warmup_steps else self.peak_lr
