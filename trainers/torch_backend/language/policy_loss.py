"""GRPO's loss for each token. Weights that make it an update's loss come from `trainers.grpo.advantages`."""

import torch
from torch import Tensor

from registry.schema import GRPO
from registry.schema.algorithm import KLEstimator
from trainers.language.backend import STATISTICS, Targets

_MAX_LOG_RATIO = 20


def policy_loss(log_prob: Tensor, entropy: Tensor, targets: Targets, settings: GRPO) -> tuple[Tensor, Tensor]:
    """The weighted sum over the tokens; and their count with the sums of `STATISTICS`."""
    old = log_prob.detach() if targets.old_log_prob is None else targets.old_log_prob
    log_ratio, advantage = (log_prob - old).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), targets.advantage
    plain = -advantage * log_ratio.exp()
    clipped = -advantage * log_ratio.exp().clamp(1 - settings.clip_low, 1 + settings.clip_high)
    losses = torch.maximum(plain, clipped)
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
            "clip_fraction": clipped > plain,
            "dual_clip_fraction": capped,
            "approx_kl": -log_ratio,
            "kl": divergence,
            "entropy": entropy,
            "sampler_gap": (old - targets.sampled_log_prob).abs(),
        }
        values = torch.stack([torch.ones_like(losses), *(by_name[name].float() for name in STATISTICS)])
    return (targets.weight * losses).sum(), (values * (targets.weight > 0)).sum(dim=1)


def kl_estimate(difference: Tensor, estimator: KLEstimator) -> Tensor:
    """From a token's log-probability less the reference's."""
    if estimator == "k3":
        inverse = (-difference).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return (inverse.exp() - inverse - 1).clamp(max=10)
    return {"k1": torch.positive, "abs": torch.abs, "k2": lambda d: d.square() / 2}[estimator](difference)
