"""The weights that a language model started from, for the KL term."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.device import from_numpy, precision_for, to_device, to_numpy, torch_device
from trainers.backends.on_torch.holding import Parameters, Tensors
from trainers.backends.on_torch.weights import claim_memory, free_memory
from trainers.core.leaves import Source
from trainers.models.causal_lm.architecture import Sized
from trainers.models.causal_lm.on_torch.model import LanguageModel
from trainers.models.generation import Packed
from trainers.system import watchdog
from trainers.system.threads import map_ahead


class TorchReference:
    """Scores responses with the starting weights, which wait on the host and are copied to the device once a step."""

    def __init__(self, blueprint: Blueprint[Sized], source: Source) -> None:
        dtype, device = getattr(torch, blueprint.dtype), torch_device()
        pieces = map_ahead(lambda leaf: from_numpy(*source(leaf)).to(dtype, copy=True), blueprint.leaves)
        self._held: Tensors = {(leaf.name, None): next(pieces) for leaf in watchdog.paced(blueprint.leaves)}
        self._visits = device.type != "cpu"
        self._weights: Parameters = {
            key: nn.Parameter(torch.empty_like(held, device=device) if self._visits else held, requires_grad=False)
            for key, held in self._held.items()
        }
        self._blueprint, self._model = blueprint, LanguageModel(self._weights, blueprint)
        if self._visits:
            free_memory(self._weights.values())

    def log_probs(self, batches: Sequence[Packed], temperature: float) -> list[np.ndarray]:
        if self._visits:
            claim_memory(self._weights.values())
            torch._foreach_copy_(list(self._weights.values()), list(self._held.values()))
        with torch.no_grad(), precision_for(self._blueprint):
            log_probs = [self._model.log_probs(to_device(batch), temperature) for batch in watchdog.paced(batches)]
        if self._visits:
            free_memory(self._weights.values())
        return list(map(to_numpy, log_probs))
