"""Spreads a model's weights over several processes with FSDP2, which gathers each layer for each pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Tensors, as_parameters
from trainers.backends.on_torch.runner import Runner
from trainers.backends.on_torch.spread import SpreadHolding
from trainers.backends.on_torch.stack import Stage
from trainers.core.leaves import Leaf
from trainers.core.sharding import shard_axis


class ShardedHolding(SpreadHolding):
    """Holds this process's shard of each weight. FSDP leaves buffers and scalars alone, so all hold those whole."""

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        if leaf.is_replicated:
            return whole
        axis = self._axis(leaf)
        length = -(-whole.shape[axis] // self._group.size())
        start = min(whole.shape[axis], length * self._group.rank())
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

    def reduce(self, gradients: Tensors) -> None:
        self.average(own for (name, _), own in gradients.items() if self.is_whole(self._leaves[name]))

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
