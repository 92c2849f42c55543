"""What both ways of spreading a model over several processes have in common."""

import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Holding
from trainers.core.sharding import Mesh


class SpreadHolding(Holding):
    """Holds this process's shard of the state, which it updates as one device would."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._mesh, self._leaves = _device_mesh(blueprint.mesh), {leaf.name: leaf for leaf in blueprint.leaves}
        self._group = self._mesh.get_group("shard")

    def norm_of_all(self, sharded: Tensor, replicated: Tensor) -> Tensor:
        dist.all_reduce(squares := sharded.square(), group=self._group)
        return (squares + replicated.square()).sqrt()

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Average tensors over the team. Whole numbers, such as a count of batches, take the first process's value."""
        for tensor in tensors:
            if tensor.is_floating_point():
                dist.all_reduce(wide := tensor.to(torch.float64, copy=True))
                tensor.copy_(wide / dist.get_world_size())
            else:
                dist.broadcast(tensor, 0)


@functools.cache
def _device_mesh(mesh: Mesh) -> DeviceMesh:
    return init_device_mesh(torch_device().type, (mesh.replicas, mesh.shards), mesh_dim_names=("replica", "shard"))
