"""Supports an ordinary `nn.Module`, which makes its own weights: lists its leaves, and binds tensors to them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch.compiler import can_compile, compile_function
from trainers.backends.on_torch.device import to_numpy, torch_device, type_name
from trainers.core.leaves import Leaf, SliceKey
from trainers.core.pointers import resolve


def construct(blueprint: Blueprint) -> nn.Module:
    """The module as its own constructor makes it, from the blueprint's seed."""
    with seeded(blueprint):
        return resolve(blueprint.builder)(blueprint)


def aliases(module: nn.Module) -> dict[str, list[str]]:
    """For each leaf of the module, all names that its `state_dict` has for that tensor. Tied weights have several."""
    names: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return {own[0]: own for own in names.values()}


def leaves_of(module: nn.Module) -> list[Leaf]:
    state = module.state_dict(keep_vars=True)
    return [
        Leaf(
            name=name,
            slice_shape=tuple(state[name].shape),
            trained=state[name].requires_grad,
            buffer=not isinstance(state[name], nn.Parameter),
            dtype=type_name(state[name]),
        )
        for name in aliases(module)
    ]


def arrays_of(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: to_numpy(tensor) for name, tensor in module.state_dict().items()}


def bind(weights: Mapping[SliceKey, Tensor], blueprint: Blueprint) -> nn.Module:
    """The module, with `weights` in place of its own."""
    module = construct(blueprint)
    for name, names in aliases(module.to(torch_device())).items():
        for alias in names:
            assign(module, alias, weights[name, None])
    return module


def assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Set the parameter or buffer that has that dotted name."""
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def is_replayable(module: nn.Module, blueprint: Blueprint) -> bool:
    """Whether a whole pass may be recorded. That would freeze whatever a user's `loss` does outside of Torch."""
    return not blueprint.plain or "loss" in getattr(module, "replayable", ())


def compile_loss(module: Any, blueprint: Blueprint, *, records: bool) -> None:
    """Compile a plain module's `loss`. Unless we record it, the compiler `records` the parts that it knows are safe."""
    if blueprint.plain and can_compile(blueprint.compile_mode):
        graphs = records and not is_replayable(module, blueprint)
        # Pictures come with their channels last. The compiler would take those for rows, and transpose them.
        options = {"layout_optimization": False, "triton.cudagraphs": graphs}
        module.loss = compile_function(module.loss, blueprint.compile_mode, **options)


def mixed_precision(blueprint: Blueprint) -> contextlib.AbstractContextManager:
    """The context in which a plain module computes in the blueprint's type. Our own layers cast for themselves."""
    if not (blueprint.plain and blueprint.dtype == "bfloat16"):
        return contextlib.nullcontext()
    return torch.autocast(torch_device().type, torch.bfloat16)


@contextlib.contextmanager
def seeded(blueprint: Blueprint, *position: int) -> Iterator[None]:
    """The context in which a plain module's random draws follow from the blueprint's seed and `position` alone."""
    if not blueprint.plain:
        yield
        return
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        torch.default_generator.manual_seed(seed := blueprint.seed_at(*position))  # `torch.manual_seed` is slow
        torch.cuda.manual_seed(seed) if torch.cuda.is_available() else None
        yield
