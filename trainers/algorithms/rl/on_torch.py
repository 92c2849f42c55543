"""GRPO's losses. The weights that make them an update's come from `grpo.advantages` and `robot_grpo.credit`."""

import torch
from torch import Tensor

from registry.schema import GRPO, RobotGRPO
from registry.schema.algorithm import KLEstimator
from trainers.algorithms.robot_grpo import backend as robot
from trainers.models.causal_lm.backend import STATISTICS, Targets

_MAX_LOG_RATIO = 20


def policy_loss(log_prob: Tensor, entropy: Tensor, targets: Targets, settings: GRPO) -> tuple[Tensor, Tensor]:
    """The weighted sum over the tokens; and their count with the sums of `STATISTICS`."""
    old = log_prob.detach() if targets.old_log_prob is None else targets.old_log_prob
    log_ratio, advantage = (log_prob - old).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), targets.advantage
    losses, is_clipped = _clipped(log_ratio.exp(), advantage, settings)
    capped = torch.zeros_like(losses, dtype=torch.bool)
    if settings.dual_clip:
        capped = (advantage < 0) & (losses > -advantage * settings.dual_clip)
        losses = torch.where(capped, -advantage * settings.dual_clip, losses)

    divergence = torch.zeros_like(losses)
    if targets.reference_log_prob is not None:
        divergence = kl_estimate(log_prob - targets.reference_log_prob, settings.kl_estimator)
        losses = losses + settings.kl_coef * divergence
    if settings.entropy_coef:
        losses = losses - settings.entropy_coef * entropy

    with torch.no_grad():
        by_name = {
            "clip_fraction": is_clipped,
            "dual_clip_fraction": capped,
            "approx_kl": -log_ratio,
            "kl": divergence,
            "entropy": entropy,
            "sampler_gap": (old - targets.sampled_log_prob).abs(),
        }
        values = torch.stack([torch.ones_like(losses), *(by_name[name].float() for name in STATISTICS)])
    return (targets.weight * losses).sum(), (values * (targets.weight > 0)).sum(dim=1)


def robot_policy_loss(log_prob: Tensor, targets: robot.Targets, settings: RobotGRPO) -> tuple[Tensor, Tensor]:
    """For `log_prob` [B, C, D]: the weighted sum over the chunks of each one's mean over its ratios; and `SUMS`."""
    change, weight = log_prob - targets.old_log_prob, targets.weight[:, :, None]
    axes = {"token": (), "action": (2,), "chunk": (1, 2)}[settings.log_prob_level]
    ratio = (change.sum(dim=axes, keepdim=True) if axes else change).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    losses, is_clipped = _clipped(ratio, targets.advantage[:, None, None], settings)
    loss = (weight * losses).mean(dim=(1, 2)).sum()
    with torch.no_grad():
        ratios, numbers = (weight[:, : ratio.shape[1]] > 0).expand_as(ratio), (weight > 0).expand_as(change)
        sums = {"loss": loss, "ratios": ratios, "clipped": is_clipped & ratios, "ratio": ratio * ratios}
        sums |= {"numbers": numbers, "log_prob_drop": -change * numbers}
        return loss, torch.stack([sums[name].sum().float() for name in robot.SUMS])


def kl_estimate(difference: Tensor, estimator: KLEstimator) -> Tensor:
    """From a token's log-probability less the reference's."""
    if estimator == "k3":
        inverse = (-difference).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return (inverse.exp() - inverse - 1).clamp(max=10)
    return {"k1": torch.positive, "abs": torch.abs, "k2": lambda d: d.square() / 2}[estimator](difference)


def _clipped(ratio: Tensor, advantage: Tensor, settings: GRPO | RobotGRPO) -> tuple[Tensor, Tensor]:
    """The losses, and where the clip binds."""
    plain, clipped = -advantage * ratio, -advantage * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return torch.maximum(plain, clipped), clipped > plain
