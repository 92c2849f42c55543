"""Runs layers one by one, each compiled and recomputed as the blueprint says."""

import functools
import importlib.util
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainers.backend import AnyBlueprint

log = logging.getLogger(__name__)


class Stage(nn.Module):
    """One layer. FSDP's hooks go on this module, and so stay outside of what is compiled."""

    def __init__(self, layer: nn.Module, blueprint: AnyBlueprint) -> None:
        super().__init__()
        self.layer = layer
        self._recompute = blueprint.recompute
        self._trains = any(parameter.requires_grad for parameter in layer.parameters())
        self._run = compiled(_run, blueprint.compile_mode)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The compiler refuses to recompute what has no backward pass.
        has_backward = torch.is_grad_enabled() and (self._trains or x.requires_grad)
        return self._run(self.layer, self._recompute and has_backward, x, *args, **kwargs)


class Stack(nn.ModuleList):
    """Layers of one kind. They share their compiled code, so compiling takes the time of one layer."""

    def __init__(self, layers: Iterable[nn.Module], blueprint: AnyBlueprint) -> None:
        super().__init__(Stage(layer, blueprint) for layer in layers)


def _run(layer: nn.Module, recompute: bool, *args: Any, **kwargs: Any) -> Any:
    # Inside the compiled region, so that the backward pass repeats only what it needs.
    if recompute:
        return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    return layer(*args, **kwargs)


@functools.cache
def can_compile(compile_mode: str | None) -> bool:
    if compile_mode is None or not torch.cuda.is_available():
        return False
    has_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
    if torch.cuda.get_device_capability() < (8, 0) or not importlib.util.find_spec("triton") or not has_compiler:
        log.warning("Compiling needs Triton, a C compiler and an Ampere or newer card. Running uncompiled.")
        return False
    return True


@functools.cache
def compiled(function: Callable[..., Any], compile_mode: str | None) -> Callable[..., Any]:
    """For the shapes that it is given, but for the axes that are marked as `varying`."""
    if not can_compile(compile_mode):
        return function
    # One function stands for four kinds of layer, each in training and in evaluation.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # CUDA graphs would overwrite one layer's output with the next one's, so no mode uses them.
    mode = "max-autotune-no-cudagraphs" if str(compile_mode).startswith("max-autotune") else "default"
    return torch.compile(function, mode=mode, dynamic=False)


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """Marks axes whose length must not cause compiling again."""
    for axis in axes if tensor.is_cuda else ():
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor
