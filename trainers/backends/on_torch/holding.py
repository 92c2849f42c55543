"""How one process holds a model's weights when it holds all of them. `sharded` has the other way."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from trainers.backends.interface import AnyBlueprint
from trainers.core.leaves import Leaf, SliceKey

Tensors = dict[SliceKey, Tensor]
Parameters = Mapping[SliceKey, nn.Parameter]
Model = TypeVar("Model", bound=nn.Module)


class Holding:
    def __init__(self, blueprint: AnyBlueprint) -> None:
        self._leaves = {leaf.name: leaf for leaf in blueprint.leaves}
        self._parameters: Parameters = {}

    @staticmethod
    def of(blueprint: AnyBlueprint) -> "Holding":
        if blueprint.mesh is None:
            return Holding(blueprint)
        from trainers.backends.on_torch.sharded import ShardedHolding  # importing FSDP takes seconds

        return ShardedHolding(blueprint)

    def own_part(self, leaf: Leaf, whole: Tensor) -> Tensor:
        return whole

    def whole(self, leaf: Leaf, own: Tensor) -> Tensor:
        return own

    def build(self, make: Callable[[Parameters], Model], weights: Tensors) -> tuple[Model, Tensors]:
        """The model, and the tensors whose memory its parameters use."""
        self._parameters = {key: nn.Parameter(tensor, self._leaves[key[0]].trained) for key, tensor in weights.items()}
        return make(self._parameters), weights

    def attach(self, gradients: Tensors) -> None:
        """Have backward passes add to these tensors."""
        is_halved = any(self._parameters[key].dtype != gradient.dtype for key, gradient in gradients.items())
        for key, gradient in gradients.items():
            parameter: Any = self._parameters[key]
            if parameter.dtype == gradient.dtype:
                parameter.grad = gradient
            if is_halved:
                parameter.total = gradient  # see `weights`

    def norm_of_all(self, own: Tensor) -> Tensor:
        return own

    def release(self) -> None:
        """Call after a forward pass that no backward pass follows."""
