"""Whether and how Torch compiles on this machine."""

import functools
import importlib.util
import logging
import os
import platform
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainers.backends.interface import Blueprint
from trainers.system import compile_cache

log = logging.getLogger(__name__)


def has_compiler() -> bool:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        return False
    return bool(importlib.util.find_spec("triton") and ("CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))))


@functools.cache
def can_compile(compile_mode: str | None) -> bool:
    if compile_mode is None or not torch.cuda.is_available():
        return False
    if not has_compiler():
        log.warning("Compiling needs Triton, a C compiler and an Ampere or newer card. Running uncompiled.")
        return False
    _configure()
    return True


def has_hopper_kernels(blueprint: Blueprint) -> bool:
    """Whether a model may use the kernels that are cut to fit an H100 or H200."""
    is_suitable = blueprint.dtype == "bfloat16" and blueprint.passes_are_local
    return is_suitable and can_compile(blueprint.compile_mode) and torch.cuda.get_device_capability() == (9, 0)


def is_compiling_for_hopper(x: Tensor) -> bool:
    """Whether the caller is being compiled for an H100 or H200, and so may call a kernel that is cut for those."""
    return x.is_cuda and torch.compiler.is_compiling() and torch.cuda.get_device_capability() == (9, 0)


@functools.cache
def compiled(function: Callable[..., Any], compile_mode: str | None) -> Callable[..., Any]:
    """`compile_function`, once for each function, where this machine can compile."""
    # The compiler's CUDA graphs would overwrite one layer's output with the next one's. `replay` records whole passes.
    return compile_function(function, compile_mode) if can_compile(compile_mode) else function


def compile_function(function: Callable[..., Any], compile_mode: str | None, **options: Any) -> Callable[..., Any]:
    """Compile a function for the shapes that it is given. Only the axes that are marked as `varying` may change."""
    mode = "max-autotune-no-cudagraphs" if str(compile_mode).startswith("max-autotune") else "default"
    return torch.compile(function, dynamic=False, options=torch._inductor.list_mode_options(mode) | options)


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """Marks axes whose length must not cause compiling again."""
    for axis in axes if tensor.is_cuda else ():
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


@functools.cache
def _configure() -> None:
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    # One function stands for four kinds of layer, each in training and in evaluation.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # A launch then need not trace the backward passes again. Ours are in the graph, and so in the cache's key.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    for name in ("_higher_order_ops.wrap", "_inductor.select_algorithm"):  # they warn of each policy and each bias
        logging.getLogger(f"torch.{name}").setLevel(logging.ERROR)
    if cache_dir() == default_cache_dir():  # the user has chosen none
        # Hosts that compile into one folder on NFS replace files that the others have open, and those then fail.
        folder = compile_cache.folder_for(f"torch-{platform.node()}")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
