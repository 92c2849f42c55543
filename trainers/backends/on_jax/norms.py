"""Norms with a backward pass of their own. With JAX's derivative, XLA writes float32 copies of the activations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from trainers.backends.on_jax.sharded import gathered
from trainers.backends.on_jax.stack import costly


def are_wanted() -> bool:
    """Whether to use these norms. A CPU keeps the plain formulas, and with them the bits of earlier releases."""
    return jax.default_backend() == "gpu"


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    """Scale `x` [B, ..., width] by its root mean square, in float32."""
    return _norm(epsilon, x, _widened(scale), None)


def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """As `rms_norm`, of `x` less its mean."""
    return _norm(epsilon, x, _widened(scale), _widened(bias))


def _widened(weight: jax.Array) -> jax.Array:
    return gathered(weight.astype(jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _norm(epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
    return _forward(epsilon, x, scale, bias)[0]


def _forward(epsilon: float, x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, Any]:
    mean = None if bias is None else costly(_mean(x.astype(jnp.float32)))
    factor = costly(jax.lax.rsqrt(_mean(jnp.square(_centred(x, mean))) + epsilon))
    y = _centred(x, mean) * factor * scale
    return (y if bias is None else y + bias).astype(x.dtype), (x, scale, mean, factor)


def _backward(_: float, kept: Any, error: jax.Array) -> tuple[jax.Array | None, ...]:
    (x, scale, mean, factor), error = kept, error.astype(jnp.float32)
    normed, pull = _centred(x, mean) * factor, error * scale
    to_x = pull - normed * _mean(pull * normed) - (0 if mean is None else _mean(pull))
    # By sample first: one long sum uses few cores.
    to_weights = error * normed, None if mean is None else error
    by_sample = jax.tree.map(lambda own: own.reshape(len(x), -1, len(scale)).sum(axis=1), to_weights)
    to_weights = jax.tree.map(lambda own: own.sum(axis=0), jax.lax.optimization_barrier(by_sample))
    return (factor * to_x).astype(x.dtype), *to_weights


_norm.defvjp(_forward, _backward)


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=-1, keepdims=True)


def _centred(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    return x.astype(jnp.float32) - (0 if mean is None else mean)
