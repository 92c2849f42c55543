"""A language model in training. Its gradients, its sampler and its reference take turns with the device's memory."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from registry.schema import GRPO, AdamW
from trainers.algorithms.rl.on_torch import policy_loss
from trainers.backends.interface import Group
from trainers.backends.on_torch.device import from_numpy, precision_for, to_device, to_numpy, torch_device
from trainers.backends.on_torch.holding import Parameters, Tensors
from trainers.backends.on_torch.state import TorchState
from trainers.core.leaves import Leaf, Source
from trainers.models.causal_lm.backend import LanguageBlueprint, Packed, Targets
from trainers.models.causal_lm.on_torch.model import LanguageModel
from trainers.models.causal_lm.on_torch.sampler import TorchSampler
from trainers.system import watchdog
from trainers.system.threads import map_ahead


class TorchLanguageLearner(TorchState[LanguageModel]):
    def __init__(
        self,
        blueprint: LanguageBlueprint,
        optimizer: AdamW,
        algorithm: GRPO,
        state: Mapping[Group, Source],
        updates: int,
        reference: Source | None,
    ) -> None:
        super().__init__(
            blueprint, functools.partial(LanguageModel, blueprint=blueprint), optimizer, None, state, updates
        )
        self._algorithm = algorithm
        self._has_gradients = True
        self._free_gradients()
        self._reference = _Reference(blueprint, reference) if reference else None
        self.sampler = TorchSampler(blueprint, self._whole_weight, self._free_gradients)

    def log_probs(self, batch: Packed) -> np.ndarray:
        with torch.no_grad(), precision_for(self._blueprint):
            log_prob, _ = self._model(to_device(batch), self._algorithm.temperature)
        self._holding.release()
        return to_numpy(log_prob)

    def reference_log_probs(self, batches: Sequence[Packed]) -> list[np.ndarray]:
        assert self._reference is not None
        with torch.no_grad(), precision_for(self._blueprint):
            return self._reference.log_probs(batches, self._algorithm.temperature)

    def accumulate(self, batch: Packed, targets: Targets) -> Tensor:
        self._claim_gradients()
        with precision_for(self._blueprint):
            log_prob, entropy = self._model(to_device(batch), self._algorithm.temperature)
            loss, sums = policy_loss(log_prob, entropy, to_device(targets), self._algorithm)
            self._backward_to_sum(loss)
        return torch.cat([loss.detach()[None], sums])

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        if group == "gradient":  # also of an update that had nothing to accumulate
            self._claim_gradients()
        return super().norm(group, leaves)

    def _whole_weight(self, leaf: Leaf) -> Tensor:
        return self._holding.whole(leaf, self._tensor("params", leaf, None))

    def _free_gradients(self) -> None:
        _free(self._tensors("gradient"))
        self._has_gradients = False

    def _claim_gradients(self) -> None:
        if not self._has_gradients:
            _claim(self._tensors("gradient"))
            torch._foreach_zero_(self._tensors("gradient"))
            self._has_gradients = True


class _Reference:
    """The starting weights. They wait on the host, and visit the device once a step."""

    def __init__(self, blueprint: LanguageBlueprint, source: Source) -> None:
        dtype, device = getattr(torch, blueprint.dtype), torch_device()
        pieces = map_ahead(lambda leaf: from_numpy(*source(leaf)).to(dtype, copy=True), blueprint.leaves)
        self._held: Tensors = {(leaf.name, None): next(pieces) for leaf in watchdog.paced(blueprint.leaves)}
        self._visits = device.type != "cpu"
        self._weights: Parameters = {
            key: nn.Parameter(torch.empty_like(held, device=device) if self._visits else held, requires_grad=False)
            for key, held in self._held.items()
        }
        self._model = LanguageModel(self._weights, blueprint)
        if self._visits:
            _free(self._weights.values())

    def log_probs(self, batches: Sequence[Packed], temperature: float) -> list[np.ndarray]:
        if self._visits:
            _claim(self._weights.values())
            torch._foreach_copy_(list(self._weights.values()), list(self._held.values()))
        log_probs = [self._model(to_device(batch), temperature)[0] for batch in watchdog.paced(batches)]
        if self._visits:
            _free(self._weights.values())
        return list(map(to_numpy, log_probs))


def _free(tensors: Iterable[Tensor]) -> None:
    """Give back the memory but keep the tensors, to which parameters and the optimizer refer."""
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)


def _claim(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.untyped_storage().resize_(tensor.numel() * tensor.element_size())
