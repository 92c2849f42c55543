"""A model in training on Torch. Its state is updated in place by fused kernels."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from registry.schema import AdamW
from trainers.backends.interface import Blueprint, Group, Objective, Pending
from trainers.backends.on_torch import plain
from trainers.backends.on_torch.adamw import update_of
from trainers.backends.on_torch.buffers import Buffers
from trainers.backends.on_torch.compiler import can_compile
from trainers.backends.on_torch.device import Arriving, copy_to_host, precision_for, torch_device
from trainers.backends.on_torch.fp8 import keep_rounded
from trainers.backends.on_torch.holding import Holding, Tensors
from trainers.backends.on_torch.mirrored import MirroredHolding
from trainers.backends.on_torch.network import TorchNetwork, frozen_network, load_tensors
from trainers.backends.on_torch.replay import Replayed
from trainers.backends.on_torch.runner import Runner
from trainers.backends.on_torch.weights import claim_memory, free_memory, halves, joined
from trainers.core.batch import Arrays, map_arrays
from trainers.core.leaves import Leaf, Source


class TorchLearner:
    """Torch's `Learner`. Of a halved leaf, the group `params` has the rounded half and `low_bits` the other."""

    def __init__(
        self, blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
    ) -> None:
        self.blueprint, self._holding = blueprint, _holding_for(blueprint)
        self._step, self._micro_step = step, 0
        load, halved = functools.partial(load_tensors, blueprint, part=self._holding.own_part), blueprint.halved
        weights, low_bits = load(blueprint.leaves, state["params"]), {}
        for key in (key for key in weights if key[0] in halved):
            weights[key], low_bits[key] = halves(weights[key])
        self._runner, weights = self._holding.build(weights)
        live = {key: weights[key] for leaf in blueprint.trained for key in leaf.keys}
        self._frozen = {key: tensor for key, tensor in weights.items() if key not in live}
        kept = {key: weights[key] for leaf in blueprint.leaves if leaf.buffer for key in leaf.keys}
        self._buffers = Buffers(self._runner.train().module, kept, self._holding)
        self._state: dict[Group | Literal["low_bits"], Tensors] = {"params": live, "low_bits": low_bits}
        for group in ("ema", "adam_mu", "adam_nu", "gradient"):
            if group in state:
                self._state[group] = load(blueprint.trained, state[group])
            elif group != "ema":
                self._state[group] = {key: torch.zeros_like(own, dtype=torch.float32) for key, own in live.items()}
            elif ema_decay is not None:
                self._state[group] = {
                    key: joined(own, low_bits[key]) if key in low_bits else own.clone() for key, own in live.items()
                }

        # The model works on the tensors of `_state`, and does not copy them. A gradient that is always there also
        # makes weights that the loss never reaches decay, as in JAX.
        self._holding.attach(self._state["gradient"])
        self._has_gradients = self._is_reduced = True
        # Large ones first, which keep the device busy while the host queues the small ones.
        order = sorted((key for key in live if live[key].numel()), key=lambda key: -live[key].numel())
        slices: list[dict[str, Tensor]] = [
            {group: tensors[key] for group, tensors in self._state.items() if key in tensors} for key in order
        ]
        self._passes: dict[Objective, Replayed] = {}
        is_recordable = blueprint.passes_are_local and not blueprint.options.deterministic
        self._may_record = is_recordable and can_compile(blueprint.compile_mode)
        self._new_update = functools.partial(update_of, slices, optimizer, ema_decay, blueprint.compile_mode)
        self._update = self._new_update(records=self._may_record)
        plain.compile_loss(self._runner.module, blueprint, records=self._may_record)
        self._served_buffers = {key: tensor.clone() for key, tensor in kept.items()}
        self._round_weights()

    @property
    def updates(self) -> int:
        """The number of updates so far, with those that were discarded."""
        return self._step

    @property
    def served(self) -> TorchNetwork:
        self._passes.clear()  # evaluation may need the memory of their graphs
        for key, tensor in self._served_buffers.items():
            tensor.copy_(self._buffers.kept[key])
        return self._served

    def accumulate(self, objective: Objective, batch: Arrays, weight: float) -> Pending:
        self._claim_gradients()
        self._holding.readable(self._state["params"])
        self._is_reduced = False
        if objective not in self._passes:
            run = functools.partial(_forward_and_backward, self._runner, self.blueprint, objective)
            records = (
                self._may_record and objective.replayable and plain.is_replayable(self._runner.module, self.blueprint)
            )
            self._passes[objective] = Replayed(run, records=records)
        self._micro_step += 1
        with precision_for(self.blueprint), plain.seeded(self.blueprint, self._step, self._micro_step, _rank()):
            pending = self._passes[objective](batch, np.array([weight], np.float32))
        return map_arrays(Arriving, pending)

    def descend(self, learning_rate: float, max_norm: float) -> float:
        norm = self.norm("gradient", self.blueprint.trained)
        self.apply(learning_rate, max_norm / max(norm, max_norm)) if math.isfinite(norm) else self.discard()
        return norm

    def apply(self, learning_rate: float, gradient_scale: float) -> None:
        self._reduce()
        self._step, self._micro_step = self._step + 1, 0
        self._update(self._step, learning_rate, gradient_scale)
        self._holding.outdate()
        self._round_weights()
        self._buffers.commit()

    def discard(self) -> None:
        self._reduce()
        torch._foreach_zero_(list(self._state["gradient"].values()))
        self._step, self._micro_step = self._step + 1, 0
        self._buffers.restore()

    def norm(self, group: Group, leaves: Sequence[Leaf]) -> float:
        if group == "gradient":
            self._reduce()
        is_whole = self._holding.is_whole
        sharded, replicated = (
            _norm([self._tensor(group, leaf, at) for leaf in leaves if is_whole(leaf) == whole for at in leaf.layers])
            for whole in (False, True)
        )
        return float(self._holding.norm_of_all(sharded, replicated))

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        if not layer:  # a save joins or gathers several of a leaf's slices at once
            for recorded in self._passes.values():
                recorded.make_room()
        return functools.partial(copy_to_host, self.whole(group, leaf, layer))

    def whole(self, group: Group, leaf: Leaf, layer: int | None = None) -> Tensor:
        """One slice of the state on the device, gathered from the team. All of a team call it together."""
        if group == "gradient":
            self._reduce()
        own = self._tensor(group, leaf, layer)
        if group == "params" and (low_bits := self._state["low_bits"].get((leaf.name, layer))) is not None:
            own = joined(own, low_bits)
        return self._holding.whole(leaf, own)

    def free_gradients(self) -> None:
        """Lend out the memory of the gradient sum between two steps. The next one takes it back."""
        free_memory(self._state["gradient"].values())
        self._has_gradients = False
        self._update = self._new_update(records=False)  # a graph would hold on to their addresses

    def weight_bytes(self) -> int:
        groups = self._frozen, self._state["params"], self._state["low_bits"]
        return sum(tensor.untyped_storage().nbytes() for tensors in groups for tensor in tensors.values())

    def peak_memory_bytes(self) -> int | None:
        if not torch.cuda.is_available():
            return None
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()

    @functools.cached_property
    def _served(self) -> TorchNetwork:
        if not self.blueprint.passes_are_local:
            return TorchNetwork(self.blueprint, self._runner, self._serving)
        averaged = functools.partial(self._holding.readable, self._state.get("ema", self._state["params"]))
        weights = self._frozen | self._served_buffers | averaged()
        return frozen_network(self.blueprint, weights, ready=lambda: contextlib.nullcontext(averaged()))

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """FSDP gathers from its own tensors, so those hold the moving average for a while."""
        self._swap_with_average()
        self._runner.eval()
        try:
            yield
        finally:
            self._runner.train()
            self._holding.release()
            self._swap_with_average()
            self._buffers.restore()

    def _round_weights(self) -> None:
        if self.blueprint.fp8 and self.blueprint.passes_are_local:
            self._holding.readable(self._state["params"])
            keep_rounded(self._runner, self.blueprint.compile_mode, backward=True)

    def _swap_with_average(self) -> None:
        for key, average in self._state.get("ema", {}).items():
            live = (target := self._state["params"][key]).clone()
            target.copy_(average)
            average.copy_(live)

    def _reduce(self) -> None:
        self._claim_gradients()
        if not self._is_reduced:
            self._holding.reduce(self._state["gradient"])
            self._is_reduced = True

    def _claim_gradients(self) -> None:
        if not self._has_gradients:
            claim_memory(gradients := list(self._state["gradient"].values()))
            torch._foreach_zero_(gradients)
            self._has_gradients = True

    def _tensor(self, group: Group, leaf: Leaf, layer: int | None) -> Tensor:
        return (self._state[group] if leaf.trained else self._frozen)[leaf.name, layer]


def _holding_for(blueprint: Blueprint) -> Holding:
    if blueprint.mesh is None:
        return Holding(blueprint)
    if blueprint.is_mirrored:
        return MirroredHolding(blueprint)
    from trainers.backends.on_torch.sharded import ShardedHolding  # importing FSDP takes seconds

    return ShardedHolding(blueprint)


def _forward_and_backward(
    runner: Runner, blueprint: Blueprint, objective: Objective, batch: Arrays, weight: Tensor
) -> Pending:
    with plain.mixed_precision(blueprint):
        losses, sums = runner(objective, batch)
    losses.backward((weight / len(losses)).where(losses.isfinite(), math.nan))
    return map_arrays(Tensor.detach, Pending(losses, sums))


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of all their values. The fused kernel takes one type at a time."""
    norms = [
        norm
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        if (alike := [tensor for tensor in tensors if tensor.dtype == dtype])
        for norm in torch._foreach_norm(alike, 2, torch.float32)
    ]
    return torch.stack(norms).norm() if norms else torch.zeros((), device=torch_device())
