"""ACT on JAX. Products run in the blueprint's type, and norms and the residual stream in float32."""

from collections.abc import Sequence

import attrs
import jax
import jax.numpy as jnp
from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.core.batch import Batch
from trainers.models.act.network import EPSILON, Architecture, Network


class Module(nnx.Module):
    """Holds a parameter under the dotted name of each leaf."""

    def __init__(self, blueprint: Blueprint[Architecture], rngs: nnx.Rngs) -> None:
        self.blueprint, self.dropout = blueprint, nnx.Dropout(blueprint.architecture.model.dropout, rngs=rngs)
        for leaf in blueprint.leaves:
            setattr(self, leaf.name, nnx.Param(jnp.zeros(())))  # the backend puts the weight here

    def loss(self, batch: Batch) -> jax.Array:
        return self._network().loss(batch)

    def predict(self, batch: Batch) -> jax.Array:
        return self._network().predict(batch)

    def _network(self) -> Network:
        blueprint = self.blueprint
        arrays = {leaf.name: getattr(self, leaf.name)[...] for leaf in blueprint.leaves}
        return _OnJax(
            blueprint.architecture, arrays | blueprint.architecture.constants(), self.dropout, blueprint.dtype
        )


@attrs.define
class _OnJax(Network):
    dtype: str

    def linear(self, x: jax.Array, weight: jax.Array, bias: jax.Array, exact: bool) -> jax.Array:
        dtype = "float32" if exact else self.dtype
        return x.astype(dtype) @ weight.astype(dtype).T + bias.astype(dtype)

    def convolution(self, x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int) -> jax.Array:
        x, kernel, bias = (array.astype(self.dtype) for array in (x, kernel, bias))
        padding, layouts = [(kernel.shape[2] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts) + bias

    def max_pool(self, x: jax.Array) -> jax.Array:
        return nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    def attention(self, query: jax.Array, key: jax.Array, value: jax.Array, seen: jax.Array | None) -> jax.Array:
        scores = jnp.matmul(query, key.mT, preferred_element_type=jnp.float32) * query.shape[-1] ** -0.5
        return self.dropped(jax.nn.softmax(scores, where=seen).astype(value.dtype)) @ value

    def layer_norm(self, x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=EPSILON) * weight + bias

    def dropped(self, x: jax.Array) -> jax.Array:
        return self.dropout(x)

    def relu(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)

    def joined(self, parts: Sequence[jax.Array], axis: int) -> jax.Array:
        return jnp.concatenate(parts, axis)

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        return jnp.full(shape, value, bool if isinstance(value, bool) else jnp.float32)
