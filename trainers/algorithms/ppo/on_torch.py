"""PPO's value head and its objective. The policy's objective is that of robot GRPO."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from registry.schema import PPO
from trainers.algorithms.ppo.critic import Targets
from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.holding import Parameters
from trainers.backends.on_torch.layers import Dense
from trainers.core.leaves import unstacked


class ValueHead(nn.Module):
    """An MLP from a policy's features to a value."""

    def __init__(self, parameters: Parameters, blueprint: Blueprint[tuple[int, ...]]) -> None:
        super().__init__()
        weights = unstacked(parameters) / "value_head"
        self.layers = nn.ModuleList(Dense(weights / str(number)) for number, _ in enumerate(blueprint.architecture, 1))

    def values(self, features: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            features = layer(features).relu()
        return last(features)[:, 0]


def objective(module: ValueHead, batch: Targets, settings: PPO) -> tuple[Tensor, dict[str, Tensor]]:
    """The value loss. The whole micro-batch counts as one row."""
    loss = value_loss(module.values(batch.features), batch, settings)[None]
    return loss, {"loss": loss}


def value_loss(values: Tensor, batch: Targets, settings: PPO) -> Tensor:
    """The weighted sum of each chunk's larger Huber loss: of its value, or of that kept near the rollout's."""
    near = batch.old_value + (values - batch.old_value).clamp(-settings.value_clip, settings.value_clip)
    plain, clipped = (F.huber_loss(own, batch.target, "none", settings.huber_delta) for own in (values, near))
    return (batch.weight * torch.maximum(plain, clipped)).sum()
