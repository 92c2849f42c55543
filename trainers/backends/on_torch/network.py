"""A model with its weights on the device, for evaluation and serving."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from trainers.backends.interface import AnyBlueprint, Blueprint, TrainingBatch
from trainers.backends.on_torch.compiler import can_compile
from trainers.backends.on_torch.device import from_numpy, precision_for, to_device, to_numpy, torch_device
from trainers.backends.on_torch.holding import Parameters, Tensors
from trainers.backends.on_torch.replay import Replayed
from trainers.core.leaves import Leaf, SliceKey, Source
from trainers.models.openvla.architecture import OpenVLABlueprint
from trainers.models.openvla.model import Scene
from trainers.models.openvla.on_torch import OpenVLA
from trainers.models.pi0.fast_inputs import Decoding
from trainers.models.pi0.flow import Steps
from trainers.models.pi0.inputs import Observation
from trainers.models.pi0.on_torch.pi0 import Pi0
from trainers.models.pi0.on_torch.pi0_fast import Pi0Fast
from trainers.system import watchdog
from trainers.system.threads import map_ahead

_INTO_HEADS = re.compile(r"/(q|kv)_einsum(_1)?/w$")
"""A product wants these with their input axis first in memory, and would otherwise copy them at each use."""


def load_tensors(
    blueprint: AnyBlueprint,
    leaves: Iterable[Leaf],
    source: Source,
    part: Callable[[Leaf, Tensor], Tensor] = lambda _, whole: whole,
) -> Tensors:
    """Only the `part` of each slice reaches the device."""
    leaves = list(leaves)
    stacked = any(leaf.num_layers for leaf in leaves)  # a source reads ahead within a leaf, but not across leaves
    slices = map(source, leaves) if stacked else map_ahead(lambda leaf: list(source(leaf)), leaves)
    return {
        (leaf.name, layer): part(leaf, from_numpy(piece))
        .contiguous()
        .to(torch_device(), torch.float32 if leaf.trained else getattr(torch, blueprint.dtype), copy=True)
        for leaf, pieces in watchdog.paced(zip(leaves, slices, strict=True))
        for layer, piece in zip(leaf.layers, pieces, strict=True)
    }


def build_model(parameters: Parameters, blueprint: Blueprint | OpenVLABlueprint) -> nn.Module:
    if isinstance(blueprint, OpenVLABlueprint):
        return OpenVLA(parameters, blueprint)
    return (Pi0 if blueprint.architecture.expert else Pi0Fast)(parameters, blueprint)


class TorchNetwork:
    """`ready` gives a context in which the model has the weights to serve. With `records`, sampling is replayed."""

    def __init__(
        self,
        blueprint: AnyBlueprint,
        model: nn.Module,
        ready: Callable[[], AbstractContextManager] = nullcontext,
        *,
        records: bool = False,
    ) -> None:
        self._blueprint, self._model, self._ready = blueprint, model, ready
        self._sample = Replayed(lambda *inputs: model.sample(*inputs), records=records)  # type: ignore[operator]

    def loss(self, batch: TrainingBatch) -> np.ndarray:
        return self._run("loss", batch)

    def sample(self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray) -> np.ndarray:
        with self._inferring():
            return to_numpy(self._sample(observation, noise, time_embeddings))

    def generate(self, plan: Decoding) -> np.ndarray:
        return self._run("generate", plan)

    def trace(
        self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray, steps: Steps
    ) -> np.ndarray:
        return self._run("trace", observation, noise, time_embeddings, steps)

    def action_logits(self, scene: Scene) -> np.ndarray:
        return self._run("action_logits", scene)

    def _run(self, method: str, *arrays: object) -> np.ndarray:
        with self._inferring():
            return to_numpy(getattr(self._model, method)(*map(to_device, arrays)))

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        with torch.no_grad(), precision_for(self._blueprint), self._ready():
            yield


def frozen_network(
    blueprint: Blueprint | OpenVLABlueprint, weights: Mapping[SliceKey, Tensor], *, records: bool = False
) -> TorchNetwork:
    parameters = {key: nn.Parameter(tensor, requires_grad=False) for key, tensor in weights.items()}
    return TorchNetwork(blueprint, build_model(parameters, blueprint), records=records)


def load_network(blueprint: Blueprint | OpenVLABlueprint, weights: Source) -> TorchNetwork:
    tensors = load_tensors(blueprint, blueprint.leaves, weights)
    for key in (key for key in tensors if _INTO_HEADS.search(key[0])):
        tensors[key] = tensors[key].movedim(-2, 0).contiguous().movedim(0, -2)
    return frozen_network(blueprint, tensors, records=can_compile(blueprint.compile_mode))
