"""pi0-FAST. `trainers.models.pi0.fast_inputs` explains its two passes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robots.tokenizers import EOS
from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.holding import Parameters
from trainers.core.leaves import unstacked
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.fast_inputs import Decoding, TokenBatch
from trainers.models.pi0.inputs import Context
from trainers.models.pi0.on_torch.gemma import KeyValue, read_on, rotation_at
from trainers.models.pi0.on_torch.layers import RMSNorm
from trainers.models.pi0.on_torch.paligemma import PaliGemma


class Pi0Fast(PaliGemma):
    """pi0-FAST: PaliGemma alone, which predicts action tokens one after another."""

    def __init__(self, parameters: Parameters, blueprint: Blueprint[Architecture]) -> None:
        super().__init__(parameters, blueprint)
        self.norm = RMSNorm(unstacked(parameters) / "PaliGemma/llm/final_norm")

    def predict(
        self, tokens: Tensor, cache: list[KeyValue], positions: Tensor, mask: Tensor, head: Tensor
    ) -> tuple[Tensor, list[KeyValue]]:
        """The logits [B, U, vocabulary] of what follows each of `tokens`, and their keys and values."""
        language = self.language
        context = Context(cache, rotation_at(positions, language.size.head_dim), mask)
        x, own = read_on(language.layers, language.embed(tokens), context)
        return F.linear(self.norm(x, None)[0].float(), head), own

    def loss(self, batch: TokenBatch) -> Tensor:
        cache = self.encode(batch.prefix, positions=batch.prefix.order)
        logits, _ = self.predict(batch.tokens, cache, batch.positions, batch.mask, self.language.embedding.float())
        surprise = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten().long(), reduction="none")
        return (batch.loss_weight * surprise.view_as(batch.targets)).sum(dim=1, keepdim=True)

    def generate(self, plan: Decoding) -> Tensor:
        start, steps = plan.prefix.order.shape[1], plan.positions.shape[1]
        room = (0, 0, 0, 0, 0, steps)
        cache = [(F.pad(key, room), F.pad(value, room)) for key, value in self.encode(plan.prefix)]
        token, written, head = plan.first, torch.zeros_like(plan.positions), self.language.embedding.float()
        for step in range(steps):
            logits, own = self.predict(
                token[:, None], cache, plan.positions[:, step, None], plan.mask[:, step, None], head
            )
            token = written[:, step] = logits[:, 0].argmax(dim=-1)
            if (written == EOS).any(dim=1).all():
                break
            for (keys, values), (key, value) in zip(cache, own, strict=True):
                keys[:, start + step], values[:, start + step] = key[:, 0], value[:, 0]
        return written
