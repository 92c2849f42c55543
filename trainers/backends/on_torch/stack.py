"""Runs layers one by one, each compiled and recomputed as the blueprint says."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from trainers.backends.interface import Blueprint
from trainers.backends.on_torch import attention  # noqa: F401  # it registers an operation
from trainers.backends.on_torch.compiler import can_compile, compiled

_Keep = Literal["input", "products", "all"]
"""What a layer holds for its backward pass. What lies between products is cheap to recompute, once it is fused."""

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
_ALWAYS_COSTLY = (
    torch.ops.aten._scaled_mm.default,
    torch.ops.trainbook.attend.default,
    torch.ops.aten._flash_attention_forward.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
)
_LARGEST_RANK = 64  # an adapter's result is as large as its weight's, and takes next to no work


class Stage(nn.Module):
    """Wraps one layer. FSDP's hooks go on this module, and so stay outside of what is compiled."""

    def __init__(self, layer: nn.Module, blueprint: Blueprint, selective: bool) -> None:
        super().__init__()
        self.layer = layer
        self._trains = any(parameter.requires_grad for parameter in layer.parameters())
        self._run = compiled(_run, blueprint.compile_mode)
        self._by_policy = selective and can_compile(blueprint.compile_mode)
        self._keep: _Keep = "input" if blueprint.options.recompute else "products" if self._by_policy else "all"

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The compiler refuses to recompute what has no backward pass.
        has_backward = torch.is_grad_enabled() and (self._trains or x.requires_grad)
        return self._run(self.layer, self._keep if has_backward else "all", self._by_policy, x, *args, **kwargs)


class Stack(nn.ModuleList):
    """Layers of one kind. They share their compiled code, so compiling takes the time of one layer.

    Args:
        selective: Whether a compiled layer keeps only its products and attention. Layers that read their weights
            through `weights` need that.
    """

    def __init__(self, layers: Iterable[nn.Module], blueprint: Blueprint, *, selective: bool = False) -> None:
        super().__init__(Stage(layer, blueprint, selective) for layer in layers)


def _run(layer: nn.Module, keep: _Keep, by_policy: bool, *args: Any, **kwargs: Any) -> Any:
    # Inside the compiled region, so that the backward pass repeats only what it needs.
    if keep == "all":
        return layer(*args, **kwargs)
    if by_policy:  # without one, the compiler keeps whatever the autograd functions of `weights` compute
        kwargs["context_fn"] = _keeping_products if keep == "products" else _keeping_nothing
    return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _cacheable(function: Callable[[], Any]) -> Callable[[], Any]:
    """Give a recomputation policy the key that the compiler's cache wants."""
    function.cache_hash = function.__name__ + inspect.getsource(sys.modules[__name__])  # type: ignore[attr-defined]
    return function


@_cacheable
def _keeping_nothing() -> Any:
    return create_selective_checkpoint_contexts([])


@_cacheable
def _keeping_products() -> Any:
    def policy(_: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_costly = operation in _ALWAYS_COSTLY or (operation in _PRODUCTS and args[-1].shape[-2] > _LARGEST_RANK)
        return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
