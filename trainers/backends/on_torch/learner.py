"""A robot policy in training."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from registry.schema import AdamW, RobotGRPO
from trainers.algorithms.rl.on_torch import robot_policy_loss
from trainers.algorithms.robot_grpo.backend import Decisions, Targets
from trainers.backends.interface import Blueprint, Group, TrainingBatch
from trainers.backends.on_torch.compiler import can_compile
from trainers.backends.on_torch.device import precision_for, to_device
from trainers.backends.on_torch.network import TorchNetwork, build_model, frozen_network
from trainers.backends.on_torch.replay import Replayed
from trainers.backends.on_torch.state import TorchState
from trainers.backends.update import apply_if_finite
from trainers.core.leaves import Source
from trainers.models.openvla.architecture import OpenVLABlueprint


class TorchLearner(TorchState[Any]):
    def __init__(
        self,
        blueprint: Blueprint | OpenVLABlueprint,
        optimizer: AdamW,
        ema_decay: float | None,
        state: Mapping[Group, Source],
        step: int,
    ) -> None:
        make = functools.partial(build_model, blueprint=blueprint)
        halved = blueprint.halved if isinstance(blueprint, Blueprint) else ()
        super().__init__(blueprint, make, optimizer, ema_decay, state, step, halved)
        if blueprint.mesh:
            self._served = TorchNetwork(blueprint, self._model, self._serving)
        else:
            self._served = frozen_network(blueprint, self._frozen | self._state.get("ema", self._state["params"]))
        records = can_compile(blueprint.compile_mode) and not blueprint.mesh and not blueprint.deterministic
        self._accumulate = Replayed(functools.partial(_accumulate, self._model), records=records)

    @property
    def served(self) -> TorchNetwork:
        self._accumulate.forget()  # evaluation may need the memory
        return self._served

    def accumulate(self, batch: TrainingBatch, weight: float) -> Tensor:
        with precision_for(self._blueprint):
            return self._accumulate(batch, np.array([weight], np.float32))

    def descend(self, learning_rate: float, max_norm: float) -> float:
        norm = self.norm("gradient", [leaf for leaf in self._blueprint.leaves if leaf.trained])
        apply_if_finite(self, 0, norm, learning_rate, max_norm)  # the norm tells of the loss too
        return norm

    def reinforce(self, decisions: Decisions, targets: Targets, settings: RobotGRPO) -> Tensor:
        with precision_for(self._blueprint):
            loss, sums = robot_policy_loss(self._model.log_probs(to_device(decisions)), to_device(targets), settings)
            self._backward_to_sum(loss)
        return sums

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """FSDP gathers from its own tensors, so those hold the moving average for a while."""
        self._swap_with_average()
        try:
            yield
        finally:
            self._holding.release()
            self._swap_with_average()

    def _swap_with_average(self) -> None:
        for key, average in self._state.get("ema", {}).items():
            live = (target := self._state["params"][key]).clone()
            target.copy_(average)
            average.copy_(live)


def _accumulate(model: Any, batch: TrainingBatch, weight: Tensor) -> Tensor:
    losses = model.loss(batch).mean(dim=1)
    losses.backward((weight / len(losses)).where(losses.isfinite(), math.nan))
    return losses.detach()
