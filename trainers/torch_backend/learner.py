"""The training state, updated in place by fused kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from registry.schema import AdamW
from trainers.backend import Blueprint, Group
from trainers.leaves import Leaf, Source
from trainers.pi0.inputs import FlowBatch
from trainers.torch_backend.device import copy_to_host, precision_for, to_device
from trainers.torch_backend.network import Tensors, TorchNetwork, load_tensors
from trainers.torch_backend.pi0 import Pi0


class TorchLearner:
    def __init__(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> None:
        self._blueprint, self._ema_decay = blueprint, ema_decay
        trained = [leaf for leaf in blueprint.leaves if leaf.trained]
        self._frozen = load_tensors(blueprint, [leaf for leaf in blueprint.leaves if not leaf.trained], state["params"])
        self._state: dict[Group, Tensors] = {
            group: load_tensors(blueprint, trained, source) for group, source in state.items()
        }
        live = self._state["params"]
        for group in ("gradient", "adam_mu", "adam_nu"):
            if group not in state:
                self._state[group] = {key: torch.zeros_like(tensor) for key, tensor in live.items()}
        if ema_decay is not None and "ema" not in state:
            self._state["ema"] = {key: tensor.clone() for key, tensor in live.items()}

        # The model, the optimizer and the served network all work on the tensors of `_state`; none copies them.
        parameters = {key: nn.Parameter(tensor, key in live) for key, tensor in (self._frozen | live).items()}
        self._model = Pi0(parameters, blueprint)
        self.served = TorchNetwork(blueprint, self._frozen | self._state.get("ema", live))
        self._optimizer = torch.optim.AdamW(
            [parameters[key] for key in live],
            betas=(optimizer.b1, optimizer.b2),
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            fused=True,
        )
        for key, tensor in live.items():
            # A gradient that is always there also makes weights that the loss never reaches decay, as in JAX.
            parameters[key].grad = self._state["gradient"][key]
            self._optimizer.state[parameters[key]] = {
                "step": tensor.new_full((), step),
                "exp_avg": self._state["adam_mu"][key],
                "exp_avg_sq": self._state["adam_nu"][key],
            }

    def accumulate(self, batch: FlowBatch, weight: float) -> Tensor:
        with precision_for(self._blueprint):
            losses = self._model.loss(to_device(batch)).mean(dim=1)
            (weight * losses.mean()).backward()
        return losses.detach()

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        tensors = [self._tensor(group, leaf, layer) for leaf in leaves for layer in leaf.layers]
        norms = [
            norm
            for dtype in (torch.float32, torch.bfloat16)
            if (alike := [tensor for tensor in tensors if tensor.dtype == dtype])
            for norm in torch._foreach_norm(alike, 2, torch.float32)
        ]
        return float(torch.stack(norms).norm())

    def apply(self, learning_rate: float, gradient_scale: float) -> None:
        gradients = self._tensors("gradient")
        if gradient_scale != 1:
            torch._foreach_mul_(gradients, gradient_scale)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        if self._ema_decay is not None:
            torch._foreach_lerp_(self._tensors("ema"), self._tensors("params"), 1 - self._ema_decay)
        torch._foreach_zero_(gradients)

    def discard(self) -> None:
        torch._foreach_zero_(self._tensors("gradient"))
        torch._foreach_add_([state["step"] for state in self._optimizer.state.values()], 1)

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        return functools.partial(copy_to_host, self._tensor(group, leaf, layer))

    def peak_memory_bytes(self) -> int | None:
        if not torch.cuda.is_available():
            return None
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()

    def _tensor(self, group: Group, leaf: Leaf, layer: int | None) -> Tensor:
        return (self._state[group] if leaf.trained else self._frozen)[leaf.name, layer]

    def _tensors(self, group: Group) -> list[Tensor]:
        return list(self._state[group].values())
