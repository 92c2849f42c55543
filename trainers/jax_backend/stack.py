"""Runs a module whose weights have a leading layer axis, adding each layer's gradient to a running sum in place.

Differentiating a plain scan builds a new gradient for the whole stack, which is then added to the sum over
micro-batches: two copies, and an 80 GB card has room for one. So the trained weights are passed through the scan as
its carry, unchanged, and come out again as the module's state. Whatever cotangent they are given there flows back
through the same carry, and each layer adds its gradient to its own slice. The learner gives them the sum so far.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.jax_backend.sharded import by_rows

Layer = TypeVar("Layer", bound=nnx.Module)


class Stack(nnx.Module, Generic[Layer]):
    def __init__(self, layers: Layer, *, recompute: bool) -> None:
        self.layers = layers
        self.recompute = recompute

    def scan(
        self, step: Callable[[Layer, Any, Any], tuple[Any, Any]], x: Any, indices: range, inputs: Any = None
    ) -> tuple[Any, Any]:
        """Run `x, output = step(layer, x, input)` for the layers at `indices`; return `x` and the stacked outputs."""
        graph, state = nnx.split(self.layers)
        trained, frozen = nnx.split_state(state, nnx.Param, ...)
        values = jax.lax.stop_gradient(trained)

        def body(carry: tuple[Any, Any], scanned: tuple[jax.Array, Any]) -> tuple[tuple[Any, Any], Any]:
            (x, passing), (index, input_) = carry, scanned
            own, passing = _take(values, passing, index)
            x, output = step(nnx.merge(graph, own, _slice(frozen, index)), by_rows(x), input_)
            return (by_rows(x), passing), output

        layer = jax.checkpoint(body, prevent_cse=False) if self.recompute else body
        (x, trained), outputs = jax.lax.scan(layer, (x, trained), (jnp.arange(indices.start, indices.stop), inputs))
        nnx.update(self.layers, trained)
        return x, outputs


def _slice(stacked: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_index_in_dim(array, index, keepdims=False), stacked)


@jax.custom_vjp
def _take(values: Any, passing: Any, index: jax.Array) -> tuple[Any, Any]:
    """One layer of `values`. Its gradient goes to `passing`, which holds the same numbers and is handed on."""
    return _slice(values, index), passing


def _take_forward(values: Any, passing: Any, index: jax.Array) -> tuple[tuple[Any, Any], jax.Array]:
    return (_slice(values, index), passing), index


def _take_backward(index: jax.Array, cotangents: tuple[Any, Any]) -> tuple[None, Any, None]:
    def add(gradient: jax.Array, total: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(total, _slice(total, index) + gradient, index, axis=0)

    return None, jax.tree.map(add, *cotangents), None


_take.defvjp(_take_forward, _take_backward)
