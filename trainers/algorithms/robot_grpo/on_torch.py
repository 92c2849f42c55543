"""GRPO's objective for a robot policy. The actions' weights, from `credit`, scale it to a whole update."""

from typing import Any

import torch
from torch import Tensor

from registry.schema import RobotGRPO
from trainers.algorithms.rl.on_torch import MAX_LOG_RATIO, clipped_losses
from trainers.algorithms.robot_grpo.credit import Targets
from trainers.core.batch import Arrays


def objective(module: Any, batch: tuple[Arrays, Targets], settings: RobotGRPO) -> tuple[Tensor, dict[str, Tensor]]:
    """GRPO's loss and the sums for its metrics. The whole micro-batch counts as one row."""
    loss, sums = robot_policy_loss(module.log_probs(batch[0]), batch[1], settings)
    return loss[None], {name: value[None] for name, value in sums.items()}


def robot_policy_loss(log_prob: Tensor, targets: Targets, settings: RobotGRPO) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss for `log_prob` [B, C, D]: the weighted sum over the chunks of each one's mean over its ratios.

    Also returns the sums for the metrics. `ratios` and `numbers` are the counts that turn the other sums into means.
    """
    change, weight = log_prob - targets.old_log_prob, targets.weight[:, :, None]
    axes = {"token": (), "action": (2,), "chunk": (1, 2)}[settings.log_prob_level]
    ratio = (change.sum(dim=axes, keepdim=True) if axes else change).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    losses, is_clipped = clipped_losses(ratio, targets.advantage[:, None, None], settings)
    if cap := getattr(settings, "dual_clip", None):
        losses = losses.minimum(cap * targets.advantage[:, None, None].abs())
    loss = (weight * losses).mean(dim=(1, 2)).sum()
    with torch.no_grad():
        ratios, numbers = (weight[:, : ratio.shape[1]] > 0).expand_as(ratio), (weight > 0).expand_as(change)
        sums = {"loss": loss, "ratios": ratios, "clipped": is_clipped & ratios, "ratio": ratio * ratios}
        sums |= {"numbers": numbers, "log_prob_drop": -change * numbers}
        return loss, {name: values.sum().float() for name, values in sums.items()}
