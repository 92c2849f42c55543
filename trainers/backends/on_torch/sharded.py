"""Spreads a model's weights over several processes with FSDP2. Each updates its own shards as one device would."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Holding, Tensors, as_parameters
from trainers.backends.on_torch.runner import Runner
from trainers.backends.on_torch.stack import Stage
from trainers.core.leaves import Leaf
from trainers.core.sharding import Mesh, shard_axis


class ShardedHolding(Holding):
    """Holds this process's shard of each weight. FSDP leaves buffers and scalars alone, so all hold those whole."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._mesh, self._leaves = _device_mesh(blueprint.mesh), {leaf.name: leaf for leaf in blueprint.leaves}
        self._group = self._mesh["shard"]

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        if leaf.is_replicated:
            return whole
        axis = self._axis(leaf)
        length = -(-whole.shape[axis] // self._group.size())
        start = min(whole.shape[axis], length * self._group.get_local_rank())
        return whole.narrow(axis, start, min(length, whole.shape[axis] - start))

    def whole(self, leaf: Leaf, own: Tensor) -> Tensor:
        return own if leaf.is_replicated else self._spread(leaf, own).full_tensor()

    def build(self, weights: Tensors) -> tuple[Runner, Tensors]:
        """Build the model without memory, shard it, and copy the weights in.

        Each layer is gathered on its own, and the rest together.
        """
        shells = {
            key: torch.empty(leaf.slice_shape, dtype=weights[key].dtype, device="meta")
            for leaf in self._blueprint.leaves
            for key in leaf.keys
            if not leaf.is_replicated
        }
        empty = as_parameters(weights | shells, self._blueprint)
        model, keys = Runner(empty, self._blueprint), {id(empty[key]): key for key in shells}
        names = {name: keys[id(parameter)] for name, parameter in model.named_parameters() if parameter.is_meta}
        scalars = {parameter for parameter in model.parameters() if not parameter.is_meta}
        groups: list[nn.Module] = [module for module in model.modules() if isinstance(module, Stage)]
        for module in groups + [model]:  # noqa: RUF005
            fully_shard(
                module,
                mesh=self._mesh,
                shard_placement_fn=lambda parameter: Shard(self._axis(self._leaves[keys[id(parameter)][0]])),
                ignored_params=scalars,
            )
        # As `to_empty`, which would wipe what is held whole too.
        self._model: Any = model._apply(
            lambda own: torch.empty_like(own, device=torch_device()) if own.is_meta else own
        )
        sharded = {names[name]: parameter for name, parameter in model.named_parameters() if name in names}
        self._parameters = {key: empty[key] for key in empty.keys() - shells.keys()} | sharded
        with torch.no_grad():
            held = {key: _local(parameter).copy_(weights[key]) for key, parameter in sharded.items()}
        return model, weights | held

    def attach(self, gradients: Tensors) -> None:
        for key in gradients.keys() & self._parameters.keys():  # a model need not use every leaf
            leaf = self._leaves[key[0]]
            self._parameters[key].grad = gradients[key] if leaf.is_replicated else self._spread(leaf, gradients[key])

    def norm_of_all(self, sharded: Tensor, replicated: Tensor) -> Tensor:
        dist.all_reduce(squares := sharded.square(), group=self._group.get_group())
        return (squares + replicated.square()).sqrt()

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Average tensors over the team. Whole numbers, such as a count of batches, take the first process's value."""
        for tensor in tensors:
            if tensor.is_floating_point():
                dist.all_reduce(wide := tensor.to(torch.float64, copy=True))
                tensor.copy_(wide / dist.get_world_size())
            else:
                dist.broadcast(tensor, 0)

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
