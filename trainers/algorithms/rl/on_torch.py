"""The terms that the objectives of reinforcement learning are made of."""

import torch
from torch import Tensor

from registry.schema import GRPO, RobotGRPO
from registry.schema.algorithms.grpo import KLEstimator

MAX_LOG_RATIO = 20


def kl_estimate(difference: Tensor, estimator: KLEstimator) -> Tensor:
    """An estimate of the KL divergence, from a token's log-probability less the reference's."""
    if estimator == "k3":
        inverse = (-difference).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return (inverse.exp() - inverse - 1).clamp(max=10)
    return {"k1": torch.positive, "abs": torch.abs, "k2": lambda d: d.square() / 2}[estimator](difference)


def clipped_losses(ratio: Tensor, advantage: Tensor, settings: GRPO | RobotGRPO) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate losses, and where the clip binds."""
    plain, clipped = -advantage * ratio, -advantage * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return torch.maximum(plain, clipped), clipped > plain
