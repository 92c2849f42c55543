"""Runs layers one by one, and says what their backward pass may keep.

A scan would compile sooner. But it needs stacked arrays, from which XLA copies each layer's weights, activations and
gradient sum before cuBLAS can use them.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.sharded import by_rows
from trainers.backends.on_jax.weights import Total


class Stage(nnx.Module):
    """Wraps one layer, so that all layers of a kind share one trace."""

    def __init__(self, layer: nnx.Module, blueprint: Blueprint) -> None:
        self.layer = layer
        self.recompute = blueprint.options.recompute

    def __call__(self, x: jax.Array, *args: Any, method: str = "__call__", **kwargs: Any) -> Any:
        graph, totals, values = nnx.split(self.layer, Total, ...)  # type: ignore[misc]
        result, totals = _run(graph, method, self.recompute, totals, x, values, args, kwargs)
        nnx.update(self.layer, totals)
        return result


def stack(layers: Iterable[nnx.Module], blueprint: Blueprint) -> nnx.List[Stage]:
    return nnx.List(Stage(layer, blueprint) for layer in layers)


def costly(x: jax.Array) -> jax.Array:
    """Mark the result of a matrix product, or a norm's statistic, as worth keeping for the backward pass.

    What lies between those is recomputed.
    """
    return checkpoint_name(x, "costly")


def _is_costly(primitive: Any, *_: Any, **params: Any) -> bool:
    return params.get("name") == "costly" or primitive.name.startswith("dot_product_attention_fwd")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    graph: nnx.GraphDef, method: str, recompute: bool, totals: nnx.State, x: jax.Array, *arrays: Any
) -> tuple[Any, nnx.State]:
    def run(totals: nnx.State, x: jax.Array, values: nnx.State, args: tuple, kwargs: dict[str, Any]) -> Any:
        layer = nnx.merge(graph, totals, values, copy=True)
        result = getattr(layer, method)(by_rows(x), *args, **kwargs)
        return by_rows(result), nnx.state(layer, Total)

    totals, x = finished_together((totals, x))  # XLA would put the weights' gradients off, and hold their inputs
    return jax.checkpoint(run, policy=None if recompute else _is_costly)(totals, x, *arrays)


@jax.custom_vjp
def finished_together(arrays: Any) -> Any:
    """Return `arrays` unchanged, with a barrier: their gradients are all computed before any is used."""
    return arrays


finished_together.defvjp(lambda arrays: (arrays, None), lambda _, gradients: (jax.lax.optimization_barrier(gradients),))
