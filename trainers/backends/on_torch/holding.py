"""Holds a model's weights whole in one process. `mirrored` and `sharded` spread them over several."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.runner import Runner
from trainers.core.leaves import Leaf, SliceKey

Tensors = dict[SliceKey, Tensor]
Parameters = Mapping[SliceKey, Any]
"""What a module is built from: an `nn.Parameter` for each slice, and a plain tensor for a buffer."""


def as_parameters(weights: Tensors, blueprint: Blueprint, *, trained: bool = True) -> Parameters:
    """Parameters that share the tensors' memory. Without `trained`, none of them has a gradient."""
    return {
        key: weights[key] if leaf.buffer else nn.Parameter(weights[key], trained and leaf.trained)
        for leaf in blueprint.leaves
        for key in leaf.keys
    }


class Holding:
    """Holds a model's weights whole, on this process's device."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._parameters: Parameters = {}

    def is_whole(self, leaf: Leaf) -> bool:
        """Whether every process of a team holds all of a leaf's state."""
        return leaf.is_replicated

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        """This process's shard of a slice."""
        return whole

    def whole(self, leaf: Leaf, own: Tensor) -> Tensor:
        """A whole slice, gathered from the team's shards."""
        return own

    def build(self, weights: Tensors) -> tuple[Runner, Tensors]:
        """Build the model. Returns it with the tensors that an update has to change."""
        self._parameters = as_parameters(weights, self._blueprint)
        return Runner(self._parameters, self._blueprint), weights

    def attach(self, gradients: Tensors) -> None:
        """Have backward passes add to these tensors."""
        is_halved = any(self._parameters[key].dtype != gradient.dtype for key, gradient in gradients.items())
        for key, gradient in gradients.items():
            parameter = self._parameters[key]
            if parameter.dtype == gradient.dtype:
                parameter.grad = gradient
            if is_halved:
                parameter.total = gradient  # see `weights`

    def readable(self, weights: Tensors) -> Tensors:
        """The tensors from which a pass reads a group of the state, such as the live weights."""
        return weights

    def outdate(self) -> None:
        """Take note that the weights have been updated."""

    def reduce(self, gradients: Tensors) -> None:
        """Make the gradient sum the team's, after passes that have added to it."""

    def norm_of_all(self, sharded: Tensor, replicated: Tensor) -> Tensor:
        """The norm over the team, from this process's norms of its shards and of the leaves that all hold whole."""
        return sharded.hypot(replicated)

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Make the team's processes agree on tensors that each holds whole."""

    def release(self) -> None:
        """Free gathered weights after a forward pass that no backward pass follows."""
