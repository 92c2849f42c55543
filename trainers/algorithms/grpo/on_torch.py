"""GRPO's objective for a language model. The tokens' weights, from `rl.advantages`, scale it to a whole update."""

import functools
from typing import Any

import torch
from torch import Tensor

from registry.schema import GRPO
from trainers.algorithms.grpo.targets import STATISTICS, Targets
from trainers.algorithms.rl.on_torch import MAX_LOG_RATIO, clipped_losses, kl_estimate
from trainers.models.generation import Packed

_MAX_SEQUENCE_LOG_RATIO = 10


def objective(
    module: Any, batch: tuple[Packed, Targets], settings: GRPO, *, by_response: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """GRPO's loss and the sums for its metrics. The whole micro-batch counts as one row."""
    packed, targets = batch
    log_prob, entropy = module.scores(packed, settings.temperature)
    responses = packed.places[packed.predictors] // packed.grid.shape[1]
    loss, sums = policy_loss(log_prob, entropy, targets, settings, responses, by_response=by_response)
    return loss[None], {"loss": loss[None], **dict(zip(("tokens", *STATISTICS), sums[:, None], strict=True))}


sequence_objective = functools.partial(objective, by_response=True)
"""GSPO's objective."""


def policy_loss(
    log_prob: Tensor,
    entropy: Tensor,
    targets: Targets,
    settings: GRPO,
    responses: Tensor | None = None,
    *,
    by_response: bool = False,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the tokens' losses, and the count of tokens followed by the sums of `STATISTICS`.

    Args:
        responses: The number of each token's response.
        by_response: Whether a token's ratio has its response's value, and its own gradient, as in GSPO.
    """

    def response_sums(values: Tensor) -> Tensor:
        assert responses is not None
        return torch.zeros_like(values).index_add_(0, responses, values.detach())[responses]

    old = log_prob.detach() if targets.old_log_prob is None else targets.old_log_prob
    log_ratio, advantage = (log_prob - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO), targets.advantage
    if by_response:
        mean = response_sums(log_prob - old) / response_sums(torch.ones_like(old))
        log_ratio = (log_prob - log_prob.detach() + mean).clamp(max=_MAX_SEQUENCE_LOG_RATIO)
    losses, is_clipped = clipped_losses(log_ratio.exp(), advantage, settings)
    capped = torch.zeros_like(losses, dtype=torch.bool)
    if settings.dual_clip:
        capped = (advantage < 0) & (losses > -advantage * settings.dual_clip)
        losses = torch.where(capped, -advantage * settings.dual_clip, losses)
    if settings.importance_weights:
        gap = old - targets.sampled_log_prob
        gap = response_sums(gap) if settings.importance_weights == "sequence" else gap
        losses = losses * gap.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp().clamp(max=settings.importance_cap or 2)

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
