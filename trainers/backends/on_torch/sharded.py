"""A model's weights over several processes, with FSDP2. The state is each one's shards, updated as on one device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard

from trainers.backends.interface import AnyBlueprint
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Holding, Model, Parameters, Tensors
from trainers.backends.on_torch.stack import Stage
from trainers.core.leaves import Leaf
from trainers.core.sharding import Mesh, shard_axis


class ShardedHolding(Holding):
    def __init__(self, blueprint: AnyBlueprint) -> None:
        super().__init__(blueprint)
        self._mesh = _device_mesh(blueprint.mesh)
        self._group = self._mesh["shard"]

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        axis = self._axis(leaf)
        length = -(-whole.shape[axis] // self._group.size())
        start = min(whole.shape[axis], length * self._group.get_local_rank())
        return whole.narrow(axis, start, min(length, whole.shape[axis] - start))

    def whole(self, leaf: Leaf, own: Tensor) -> Tensor:
        return self._spread(leaf, own).full_tensor()

    def build(self, make: Callable[[Parameters], Model], weights: Tensors) -> tuple[Model, Tensors]:
        """The model is built without memory. Each layer is gathered on its own, and the rest together."""
        empty = {
            key: nn.Parameter(torch.empty(leaf.slice_shape, dtype=shard.dtype, device="meta"), leaf.trained)
            for key, shard in weights.items()
            for leaf in [self._leaves[key[0]]]
        }
        model, keys = make(empty), {id(parameter): key for key, parameter in empty.items()}
        names = {name: keys[id(parameter)] for name, parameter in model.named_parameters()}
        groups: list[nn.Module] = [module for module in model.modules() if isinstance(module, Stage)]
        for module in groups + [model]:  # noqa: RUF005
            fully_shard(
                module, mesh=self._mesh, shard_placement_fn=lambda p: Shard(self._axis(self._leaves[keys[id(p)][0]]))
            )
        for method in getattr(model, "entry_points", ()):
            register_fsdp_forward_method(model, method)
        self._model: Any = model.to_empty(device=torch_device())
        self._parameters = {names[name]: parameter for name, parameter in model.named_parameters()}
        with torch.no_grad():
            held = {key: _local(parameter).copy_(weights[key]) for key, parameter in self._parameters.items()}
        return model, weights | held

    def attach(self, gradients: Tensors) -> None:
        for key in gradients.keys() & self._parameters.keys():  # a model need not use every leaf
            self._parameters[key].grad = self._spread(self._leaves[key[0]], gradients[key])

    def norm_of_all(self, own: Tensor) -> Tensor:
        dist.all_reduce(squares := own.square(), group=self._group.get_group())
        return squares.sqrt()

    def release(self) -> None:
        self._model.reshard()

    def _axis(self, leaf: Leaf) -> int:
        return shard_axis(leaf, self._group.size()) or 0  # FSDP2 pads the first axis where none divides

    def _spread(self, leaf: Leaf, shard: Tensor) -> DTensor:
        whole, placements = torch.empty(leaf.slice_shape, device="meta"), [Replicate(), Shard(self._axis(leaf))]
        return DTensor.from_local(shard, self._mesh, placements, shape=whole.shape, stride=whole.stride())


def _local(parameter: Tensor) -> Tensor:
    assert isinstance(parameter, DTensor)
    return parameter.to_local().detach()


@functools.cache
def _device_mesh(mesh: Mesh) -> DeviceMesh:
    return init_device_mesh(torch_device().type, (mesh.replicas, mesh.shards), mesh_dim_names=("replica", "shard"))
