"""PaliGemma, with which all of the pi0 family starts: a vision tower and a language model."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.holding import Parameters
from trainers.core.leaves import layers_of, unstacked
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.inputs import Prefix
from trainers.models.pi0.on_torch.gemma import KeyValue, LanguageModel
from trainers.models.pi0.on_torch.siglip import SigLIP


class PaliGemma(nn.Module):
    """Encodes pictures and a prompt as the language model's keys and values."""

    def __init__(self, parameters: Parameters, blueprint: Blueprint[Architecture]) -> None:
        super().__init__()
        weights, blocks = unstacked(parameters), layers_of(parameters, "PaliGemma/img/Transformer/encoderblock")
        self.dtype = getattr(torch, blueprint.dtype)
        self.vision = SigLIP(weights / "PaliGemma/img", blocks, blueprint)
        self.language = LanguageModel(
            weights / "PaliGemma/llm", layers_of(parameters, "PaliGemma/llm/layers"), blueprint
        )

    def encode(self, prefix: Prefix, positions: Tensor | None = None) -> list[KeyValue]:
        """The keys and values of the pictures and the prompt. Without `positions`, only valid tokens count."""
        return [key_value for _, key_value in self.read(prefix, positions)]

    def read(
        self, prefix: Prefix, positions: Tensor | None = None, *, whole: bool = False
    ) -> Iterator[tuple[Tensor, KeyValue]]:
        """`encode` layer by layer, with each layer's output. The last one has that only if it is run `whole`."""
        tokens = self.language.embed(prefix.tokens)
        size, cameras = prefix.images.shape[:2]
        if cameras:
            seen = self.vision(prefix.images.flatten(0, 1))
            tokens = torch.cat([seen.reshape(size, -1, seen.shape[-1]), tokens], dim=1)
        valid_first = tokens.gather(1, prefix.order.long()[:, :, None].expand_as(tokens))
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None] if positions is None else positions
        return self.language(valid_first, positions, prefix.length, whole)
