"""Builds the module of a blueprint, behind the one entry through which it is called."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch import plain
from trainers.core.leaves import SliceKey
from trainers.core.pointers import resolve


class Runner(nn.Module):
    """Calls any function of a model's module within `forward`, as that is where FSDP gathers the weights."""

    def __init__(self, weights: Mapping[SliceKey, Tensor], blueprint: Blueprint) -> None:
        super().__init__()
        self.module = (plain.bind if blueprint.plain else resolve(blueprint.builder))(weights, blueprint)

    def forward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self.module, *args, **kwargs)
