"""A weight as the model reads it. Each read adds its gradient to the running sum, in place.

Differentiating with respect to the weights would build a new gradient, to be added to the sum over micro-batches: two
copies, and an 80 GB card has room for one. So the weights are constants, and each has a `total` of its shape that
passes through every read unchanged. Whatever cotangent that is given at the end flows back through the same reads, and
each adds its own gradient. The learner gives it the sum so far.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backends.on_jax.sharded import gathered, is_spread
from trainers.core.leaves import Scope, SliceKey

Held = Any
"""A slice on the device: an array, or a list of a pair's two members. XLA would copy those out of one array."""


class Total(nnx.Variable):
    """Stands for a weight's gradient sum. Its numbers are never read."""


class Weight(nnx.Module):
    """One slice of a weight, with its gradient sum `total` unless it is frozen. `member` indexes its first axis."""

    def __init__(self, value: Held, total: Held | None = None, input_axis: int | None = None) -> None:
        self.input_axis = input_axis
        self.value = nnx.Variable(value)
        self.total = nnx.data(None if total is None else Total(total))

    @classmethod
    def served(cls, value: Held, input_axis: int | None) -> "Weight":
        """A weight that is held with its `input_axis` first. A product would otherwise copy it at each use."""
        return cls(jnp.moveaxis(value, input_axis, 0) if input_axis else value, input_axis=input_axis)

    def read(self) -> jax.Array:
        if self.input_axis:  # here, XLA cancels it against the product's own transposition
            return jnp.moveaxis(self.value.get_value(), 0, self.input_axis)
        return self.value.get_value() if self.total is None else self._through(_read, None)

    def like(self, x: jax.Array, member: int | None = None) -> jax.Array:
        """The weight in the type of `x`. It is cast first, so that a sharded weight travels in the narrow type."""
        return gathered((self.read() if member is None else self.read()[member]).astype(x.dtype))

    def applied_to(self, x: jax.Array, axes: int, member: int | None = None) -> jax.Array:
        """The product of `x` with the weight, over the last `axes` axes of `x`."""
        if self.total is None or is_spread():
            return jnp.tensordot(x, self.like(x, member), axes)
        return self._through(functools.partial(_product, axes, x), member)

    def _through(self, use: Callable[[Held, Held], tuple[jax.Array, Held]], member: int | None) -> jax.Array:
        assert self.total is not None
        value, total = self.value.get_value(), self.total.get_value()
        if member is None:
            result, total = use(value, total)
        else:
            total = list(total)
            result, total[member] = use(value[member], total[member])
        self.total.set_value(total)
        return result


Weights = Scope[Weight]
Slices = Mapping[SliceKey, Weight]


@jax.custom_vjp
def _read(value: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    return value, total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(axes: int, x: jax.Array, value: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.tensordot(x, value.astype(x.dtype), axes), total


def _product_backward(axes: int, saved: Any, cotangents: Any) -> tuple[jax.Array, None, jax.Array]:
    """The backward pass of `_product`.

    The weight's gradient is float32, so cuBLAS adds it to the sum as it writes it.
    """
    (x, value), (dy, total) = saved, cotangents
    rows = x.reshape(-1, math.prod(x.shape[-axes:]))
    dy, matrix = dy.reshape(len(rows), -1), value.astype(x.dtype).reshape(rows.shape[1], -1)
    added = total.reshape(matrix.shape) + jnp.einsum("ri,ro->io", rows, dy, preferred_element_type=jnp.float32)
    return jnp.einsum("ro,io->ri", dy, matrix).reshape(x.shape), None, added.reshape(total.shape)


_read.defvjp(lambda *args: (args, None), lambda _, cotangents: (None, cotangents[1] + cotangents[0]))
_product.defvjp(lambda *args: (_product.fun(*args), args[1:3]), _product_backward)
