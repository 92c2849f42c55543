"""Spreads a model's weights over several processes with FSDP2, which gathers each layer for each pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.device import torch_device
from trainers.backends.on_torch.holding import Tensors, as_parameters
from trainers.backends.on_torch.runner import Runner
from trainers.backends.on_torch.spread import SpreadHolding
from trainers.backends.on_torch.stack import Stage
from trainers.core.leaves import Leaf
from trainers.core.sharding import shard_axis

_NARROW = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)


class ShardedHolding(SpreadHolding):
    """Holds this process's shard of each weight. FSDP leaves buffers and scalars alone, so all hold those whole.

    Where a model reads its layers' matrices in bfloat16 alone, they travel so. FSDP has one type for a layer, so all
    then hold the layers' vectors whole too.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._is_narrow = blueprint.dtype == "bfloat16" and any(leaf.halved for leaf in blueprint.trained)

    def is_whole(self, leaf: Leaf) -> bool:
        return leaf.is_replicated or (self._is_narrow and bool(leaf.num_layers) and not leaf.halved)

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        if self.is_whole(leaf):
            return whole
        axis = self._axis(leaf)
        length = -(-whole.shape[axis] // self._group.size())
        start = min(whole.shape[axis], length * self._group.rank())
        return whole.narrow(axis, start, min(length, whole.shape[axis] - start))

    def whole(self, leaf: Leaf, own: Tensor) -> Tensor:
        return own if self.is_whole(leaf) else self._spread(leaf, own).full_tensor()

    def build(self, weights: Tensors) -> tuple[Runner, Tensors]:
        """Build the model without memory, shard it, and copy the weights in.

        Each layer is gathered on its own, and the rest together.
        """
        shells = {
            key: torch.empty(leaf.slice_shape, dtype=weights[key].dtype, device="meta")
            for leaf in self._blueprint.leaves
            for key in leaf.keys
            if not self.is_whole(leaf)
        }
        empty = as_parameters(weights | shells, self._blueprint)
        model, keys = Runner(empty, self._blueprint), {id(empty[key]): key for key in shells}
        names = {name: keys[id(parameter)] for name, parameter in model.named_parameters() if parameter.is_meta}
        held_whole = {parameter for parameter in model.parameters() if not parameter.is_meta}
        groups: list[nn.Module] = [module for module in model.modules() if isinstance(module, Stage)]
        for module in groups + [model]:  # noqa: RUF005
            fully_shard(
                module,
                mesh=self._mesh,
                shard_placement_fn=lambda parameter: Shard(self._axis(self._leaves[keys[id(parameter)][0]])),
                mp_policy=_NARROW if self._is_narrow and module is not model else MixedPrecisionPolicy(),
                ignored_params=held_whole,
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
            self._parameters[key].grad = gradients[key] if self.is_whole(leaf) else self._spread(leaf, gradients[key])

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
