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
from trainers.torch_backend.network import Tensors, TorchNetwork, frozen_network, load_tensors
from trainers.torch_backend.pi0 import Pi0


class TorchLearner:
    def __init__(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> None:
        self._blueprint, self._ema_decay = blueprint, ema_decay
        trained = [leaf for leaf in blueprint.leaves if leaf.trained]
        self._model, weights = self._build(load_tensors(blueprint, blueprint.leaves, state["params"], self._own_part))
        live = {(leaf.name, layer): weights[leaf.name, layer] for leaf in trained for layer in leaf.layers}
        self._frozen = {key: tensor for key, tensor in weights.items() if key not in live}
        self._state: dict[Group, Tensors] = {"params": live}
        for group in ("ema", "adam_mu", "adam_nu", "gradient"):
            if group in state:
                self._state[group] = load_tensors(blueprint, trained, state[group], self._own_part)
            elif group != "ema":
                self._state[group] = {key: torch.zeros_like(tensor) for key, tensor in live.items()}
            elif ema_decay is not None:
                self._state[group] = {key: tensor.clone() for key, tensor in live.items()}

        # The model, the optimizer and the served network all work on the tensors of `_state`; none copies them.
        self._attach(self._state["gradient"])
        self.served = self._serve()
        self._optimizer = torch.optim.AdamW(
            live.values(),
            betas=(optimizer.b1, optimizer.b2),
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            fused=True,
        )
        for key, tensor in live.items():
            # A gradient that is always there also makes weights that the loss never reaches decay, as in JAX.
            tensor.grad = self._state["gradient"][key]
            self._optimizer.state[tensor] = {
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
        return float(self._norm_of_all(torch.stack(norms).norm()))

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

    def weight_bytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in (self._frozen | self._state["params"]).values())

    def peak_memory_bytes(self) -> int | None:
        if not torch.cuda.is_available():
            return None
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()

    def _tensor(self, group: Group, leaf: Leaf, layer: int | None) -> Tensor:
        return (self._state[group] if leaf.trained else self._frozen)[leaf.name, layer]

    def _tensors(self, group: Group) -> list[Tensor]:
        return list(self._state[group].values())

    # What a sharded learner does in another way.

    def _own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        return whole

    def _build(self, weights: Tensors) -> tuple[Pi0, Tensors]:
        """The model, and the tensors whose memory its parameters use."""
        trained = {leaf.name for leaf in self._blueprint.leaves if leaf.trained}
        self._parameters = {key: nn.Parameter(tensor, key[0] in trained) for key, tensor in weights.items()}
        return Pi0(self._parameters, self._blueprint), weights

    def _attach(self, gradients: Tensors) -> None:
        for key, gradient in gradients.items():
            self._parameters[key].grad = gradient

    def _norm_of_all(self, own: Tensor) -> Tensor:
        return own

    def _serve(self) -> TorchNetwork:
        return frozen_network(self._blueprint, self._frozen | self._state.get("ema", self._state["params"]))
