"""The training state, updated in place by fused kernels."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from registry.schema import AdamW
from trainers.backend import AnyBlueprint, Group
from trainers.leaves import Leaf, Source
from trainers.torch_backend.device import copy_to_host
from trainers.torch_backend.holding import Holding, Model, Parameters, Tensors
from trainers.torch_backend.network import load_tensors


class TorchState(Generic[Model]):
    def __init__(
        self,
        blueprint: AnyBlueprint,
        make: Callable[[Parameters], Model],
        optimizer: AdamW,
        ema_decay: float | None,
        state: Mapping[Group, Source],
        step: int,
    ) -> None:
        self._blueprint, self._ema_decay, self._holding = blueprint, ema_decay, Holding.of(blueprint)
        load = functools.partial(load_tensors, blueprint, part=self._holding.own_part)
        trained = [leaf for leaf in blueprint.leaves if leaf.trained]
        self._model, weights = self._holding.build(make, load(blueprint.leaves, state["params"]))
        live = {(leaf.name, layer): weights[leaf.name, layer] for leaf in trained for layer in leaf.layers}
        self._frozen = {key: tensor for key, tensor in weights.items() if key not in live}
        self._state: dict[Group, Tensors] = {"params": live}
        for group in ("ema", "adam_mu", "adam_nu", "gradient"):
            if group in state:
                self._state[group] = load(trained, state[group])
            elif group != "ema":
                self._state[group] = {key: torch.zeros_like(tensor) for key, tensor in live.items()}
            elif ema_decay is not None:
                self._state[group] = {key: tensor.clone() for key, tensor in live.items()}

        # The model works on the tensors of `_state`, and does not copy them. A gradient that is always there also
        # makes weights that the loss never reaches decay, as in JAX.
        self._holding.attach(self._state["gradient"])
        self._optimizer, self._steps = optimizer, [tensor.new_full((), step) for tensor in live.values()]

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        tensors = [self._tensor(group, leaf, layer) for leaf in leaves for layer in leaf.layers]
        norms = [
            norm
            for dtype in (torch.float32, torch.bfloat16)
            if (alike := [tensor for tensor in tensors if tensor.dtype == dtype])
            for norm in torch._foreach_norm(alike, 2, torch.float32)
        ]
        return float(self._holding.norm_of_all(torch.stack(norms).norm()))

    def apply(self, learning_rate: float, gradient_scale: float) -> None:
        gradients = self._tensors("gradient")
        if gradient_scale != 1:
            torch._foreach_mul_(gradients, gradient_scale)
        adamw(
            self._tensors("params"),
            gradients,
            self._tensors("adam_mu"),
            self._tensors("adam_nu"),
            [],
            self._steps,
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=learning_rate,
            beta1=self._optimizer.b1,
            beta2=self._optimizer.b2,
            eps=self._optimizer.eps,
            weight_decay=self._optimizer.weight_decay,
        )
        if self._ema_decay is not None:
            torch._foreach_lerp_(self._tensors("ema"), self._tensors("params"), 1 - self._ema_decay)
        torch._foreach_zero_(gradients)

    def discard(self) -> None:
        torch._foreach_zero_(self._tensors("gradient"))
        torch._foreach_add_(self._steps, 1)

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        return functools.partial(copy_to_host, self._holding.whole(leaf, self._tensor(group, leaf, layer)))

    def weight_bytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in (self._frozen | self._state["params"]).values())

    def peak_memory_bytes(self) -> int | None:
        if not torch.cuda.is_available():
            return None
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()

    def _backward_to_sum(self, loss: Tensor) -> None:
        """Add up the processes' gradients, of which FSDP takes the mean."""
        (loss * (self._blueprint.mesh.devices if self._blueprint.mesh else 1)).backward()

    def _tensor(self, group: Group, leaf: Leaf, layer: int | None) -> Tensor:
        return (self._state[group] if leaf.trained else self._frozen)[leaf.name, layer]

    def _tensors(self, group: Group) -> list[Tensor]:
        return list(self._state[group].values())
