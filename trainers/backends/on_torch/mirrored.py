"""Shards only the optimizer's work. A pass runs as on one device, on whole copies of weights and gradient sum."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.holding import Tensors
from trainers.backends.on_torch.overlap import Overlap
from trainers.backends.on_torch.runner import Runner
from trainers.backends.on_torch.spread import SpreadHolding
from trainers.core.leaves import Leaf

# Torch has renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class MirroredHolding(SpreadHolding):
    """Gathers the weights and reduces the gradient once a step. A shard is a stretch of a flattened slice."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._mirror: Tensors = {}
        self._totals: Tensors = {}
        self._shown: Tensors | None = None  # whose shards the mirror was gathered from

    def is_whole(self, leaf: Leaf) -> bool:
        shards = self._group.size()
        return shards == 1 or not leaf.trained or math.prod(leaf.slice_shape) % shards > 0

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        return whole if self.is_whole(leaf) else whole.reshape(self._group.size(), -1)[self._group.rank()]

    def whole(self, leaf: Leaf, own: Tensor) -> Tensor:
        return own if self.is_whole(leaf) else self._gather(own, own.new_empty(leaf.slice_shape))

    def build(self, weights: Tensors) -> tuple[Runner, Tensors]:
        sharded = (leaf for leaf in self._blueprint.leaves if not self.is_whole(leaf))
        self._mirror = {key: self.whole(leaf, weights[key]) for leaf in sharded for key in leaf.keys}
        runner, _ = super().build(weights | self._mirror)
        self._overlap = Overlap(runner, self._parameters)
        return runner, weights

    def attach(self, gradients: Tensors) -> None:
        self._totals = {key: torch.zeros_like(whole, dtype=torch.float32) for key, whole in self._mirror.items()}
        super().attach(gradients | self._totals)

    def readable(self, weights: Tensors) -> Tensors:
        if self._shown is not weights:
            for key, whole in self._mirror.items():
                self._gather(weights[key].to(whole.dtype), whole)
            self._shown = weights
        return weights | self._mirror

    def outdate(self) -> None:
        self._shown = None

    def reduce(self, gradients: Tensors) -> None:
        self._overlap.when_summed(gradients, lambda key: self._reduce(gradients[key], self._totals.get(key)))

    def _reduce(self, own: Tensor, total: Tensor | None) -> None:
        if total is None:
            _average(own, dist.group.WORLD)
            return
        _reduce_scatter(part := torch.empty_like(own), total.view(-1), dist.ReduceOp.AVG, self._group)
        own += _average(part, self._mesh.get_group("replica"))
        total.zero_()

    def _gather(self, own: Tensor, whole: Tensor) -> Tensor:
        _all_gather(whole.view(-1), own, self._group)
        return whole


def _average(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if dist.get_world_size(group) > 1:
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
    return tensor
