"""The training state, updated in place by fused kernels."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from registry.schema import AdamW
from trainers.backends.interface import AnyBlueprint, Group
from trainers.backends.on_torch.compiler import can_compile
from trainers.backends.on_torch.device import copy_to_host
from trainers.backends.on_torch.holding import Holding, Model, Parameters, Tensors
from trainers.backends.on_torch.network import load_tensors
from trainers.backends.on_torch.weights import halves, joined
from trainers.core.leaves import Leaf, Source


class TorchState(Generic[Model]):
    """Of the `halved` leaves, `params` has the rounded half and `low_bits` the other."""

    def __init__(
        self,
        blueprint: AnyBlueprint,
        make: Callable[[Parameters], Model],
        optimizer: AdamW,
        ema_decay: float | None,
        state: Mapping[Group, Source],
        step: int,
        halved: Collection[str] = (),
    ) -> None:
        self._blueprint, self._holding = blueprint, Holding.of(blueprint)
        self._optimizer, self._ema_decay, self._step = optimizer, ema_decay, step
        load = functools.partial(load_tensors, blueprint, part=self._holding.own_part)
        trained = [leaf for leaf in blueprint.leaves if leaf.trained]
        weights, low_bits = load(blueprint.leaves, state["params"]), {}
        for key in (key for key in weights if key[0] in halved):
            weights[key], low_bits[key] = halves(weights[key])
        self._model, weights = self._holding.build(make, weights)
        live = {key: weights[key] for leaf in trained for key in leaf.keys}
        self._frozen = {key: tensor for key, tensor in weights.items() if key not in live}
        self._state: dict[Group | Literal["low_bits"], Tensors] = {"params": live, "low_bits": low_bits}
        for group in ("ema", "adam_mu", "adam_nu", "gradient"):
            if group in state:
                self._state[group] = load(trained, state[group])
            elif group != "ema":
                self._state[group] = {key: torch.zeros_like(own, dtype=torch.float32) for key, own in live.items()}
            elif ema_decay is not None:
                self._state[group] = {
                    key: joined(own, low_bits[key]) if key in low_bits else own.clone() for key, own in live.items()
                }

        # The model works on the tensors of `_state`, and does not copy them. A gradient that is always there also
        # makes weights that the loss never reaches decay, as in JAX.
        self._holding.attach(self._state["gradient"])
        # Large ones first, which keep the device busy while the host queues the small ones.
        order = sorted((key for key in live if live[key].numel()), key=lambda key: -live[key].numel())
        self._parts: list[dict[str, Tensor]] = [
            {group: tensors[key] for group, tensors in self._state.items() if key in tensors} for key in order
        ]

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
        update: Callable[..., None] = plain_update
        if can_compile(self._blueprint.compile_mode):
            from trainers.backends.on_torch.adamw_kernel import update
        self._step += 1
        for parts in self._parts:
            update(parts, self._optimizer, self._ema_decay, self._step, learning_rate, gradient_scale)

    def discard(self) -> None:
        torch._foreach_zero_(self._tensors("gradient"))
        self._step += 1

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        own = self._tensor(group, leaf, layer)
        if group == "params" and (low_bits := self._state["low_bits"].get((leaf.name, layer))) is not None:
            own = joined(own, low_bits)
        return functools.partial(copy_to_host, self._holding.whole(leaf, own))

    def weight_bytes(self) -> int:
        groups = self._frozen, self._state["params"], self._state["low_bits"]
        return sum(tensor.untyped_storage().nbytes() for tensors in groups for tensor in tensors.values())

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


def plain_update(
    parts: dict[str, Tensor], settings: AdamW, ema_decay: float | None, count: int, learning_rate: float, scale: float
) -> None:
    """What `adamw_kernel.update` does, without Triton."""
    weight = joined(parts["params"], parts["low_bits"]) if "low_bits" in parts else parts["params"]
    adamw(
        [weight],
        [parts["gradient"].mul_(scale)],
        [parts["adam_mu"]],
        [parts["adam_nu"]],
        [],
        [weight.new_full((), count - 1)],
        fused=True,
        amsgrad=False,
        maximize=False,
        lr=learning_rate,
        beta1=settings.b1,
        beta2=settings.b2,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
    )
    parts["gradient"].zero_()
    if ema_decay is not None:
        parts["ema"].lerp_(weight, 1 - ema_decay)
    if "low_bits" in parts:
        for group, half in zip(("params", "low_bits"), halves(weight), strict=True):
            parts[group].copy_(half)
