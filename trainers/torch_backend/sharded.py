"""Training on several processes, with FSDP2."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard

from trainers.backend import Group
from trainers.leaves import Leaf
from trainers.sharding import Mesh, shard_axis
from trainers.torch_backend.device import copy_to_host, torch_device
from trainers.torch_backend.learner import TorchLearner
from trainers.torch_backend.network import Tensors, TorchNetwork
from trainers.torch_backend.pi0 import Pi0
from trainers.torch_backend.stack import Stage


class ShardedLearner(TorchLearner):
    """Its state is this process's shard of each tensor, so the update is that of one device."""

    def fetch(self, group: Group, leaf: Leaf, layer: int | None) -> Callable[[], np.ndarray]:
        return functools.partial(copy_to_host, self._spread(leaf, self._tensor(group, leaf, layer)).full_tensor())

    @property
    def _mesh(self) -> DeviceMesh:
        return _device_mesh(self._blueprint.mesh)

    def _own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        axis, size = self._axis(leaf), self._mesh["shard"].size()
        length = -(-whole.shape[axis] // size)
        start = min(whole.shape[axis], length * self._mesh["shard"].get_local_rank())
        return whole.narrow(axis, start, min(length, whole.shape[axis] - start))

    def _build(self, weights: Tensors) -> tuple[Pi0, Tensors]:
        leaves = {leaf.name: leaf for leaf in self._blueprint.leaves}
        empty = {
            key: nn.Parameter(
                torch.empty(leaves[key[0]].slice_shape, dtype=shard.dtype, device="meta"), leaves[key[0]].trained
            )
            for key, shard in weights.items()
        }
        model, keys = Pi0(empty, self._blueprint), {id(parameter): key for key, parameter in empty.items()}
        self._keys = {name: keys[id(parameter)] for name, parameter in model.named_parameters()}
        for module in (*(module for module in model.modules() if isinstance(module, Stage)), model):
            fully_shard(module, mesh=self._mesh, shard_placement_fn=lambda p: Shard(self._axis(leaves[keys[id(p)][0]])))
        for method in ("loss", "sample"):
            register_fsdp_forward_method(model, method)
        model.to_empty(device=torch_device())
        with torch.no_grad():
            held = {
                self._keys[name]: parameter.to_local().detach().copy_(weights[self._keys[name]])  # type: ignore[attr-defined]
                for name, parameter in model.named_parameters()
            }
        return model, weights | held

    def _attach(self, gradients: Tensors) -> None:
        leaves = {leaf.name: leaf for leaf in self._blueprint.leaves}
        for name, parameter in self._model.named_parameters():
            if (key := self._keys[name]) in gradients:
                parameter.grad = self._spread(leaves[key[0]], gradients[key])

    def _norm_of_all(self, own: Tensor) -> Tensor:
        dist.all_reduce(squares := own.square(), group=self._mesh["shard"].get_group())
        return squares.sqrt()

    def _serve(self) -> TorchNetwork:
        return TorchNetwork(self._blueprint, self._model, self._serving)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        """FSDP gathers from its own tensors, so those hold the moving average for a while."""
        self._swap_in_average()
        try:
            yield
        finally:
            self._model.reshard()  # type: ignore[operator]
            self._swap_in_average()

    def _swap_in_average(self) -> None:
        for key, average in self._state.get("ema", {}).items():
            live = (target := self._state["params"][key]).clone()
            target.copy_(average)
            average.copy_(live)

    def _axis(self, leaf: Leaf) -> int:
        return shard_axis(leaf, self._mesh["shard"].size()) or 0  # FSDP2 pads the first axis where none divides

    def _spread(self, leaf: Leaf, shard: Tensor) -> DTensor:
        whole, placements = torch.empty(leaf.slice_shape, device="meta"), [Replicate(), Shard(self._axis(leaf))]
        return DTensor.from_local(shard, self._mesh, placements, shape=whole.shape, stride=whole.stride())


@functools.cache
def _device_mesh(mesh: Mesh) -> DeviceMesh:
    return init_device_mesh(torch_device().type, (mesh.replicas, mesh.shards), mesh_dim_names=("replica", "shard"))
