"""A model with its weights on the device, for evaluation and serving."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainers.backend import Blueprint
from trainers.jax_backend.device import compile_for
from trainers.jax_backend.layers import Frozen
from trainers.jax_backend.pi0 import Pi0
from trainers.jax_backend.sharded import OwnRows, by_rows, from_slices, sharding_of, spread
from trainers.leaves import Leaf, Source, assemble
from trainers.pi0.inputs import FlowBatch, Observation

Arrays = dict[str, jax.Array]


def load_arrays(blueprint: Blueprint, leaves: Iterable[Leaf], source: Source) -> Arrays:
    def load(leaf: Leaf) -> jax.Array:
        dtype = jnp.float32 if leaf.trained else jnp.dtype(blueprint.dtype)
        if sharding := sharding_of(leaf, blueprint.mesh):
            return from_slices(leaf, source(leaf), sharding, dtype).block_until_ready()
        # A copy: on a CPU the device may otherwise share, and an update overwrite, the source's memory.
        array = jnp.array(assemble(leaf, source(leaf)), copy=True)
        return array.astype(dtype).block_until_ready()

    return {leaf.name: load(leaf) for leaf in leaves}


class JaxNetwork:
    def __init__(self, blueprint: Blueprint, weights: Arrays) -> None:
        self._blueprint = blueprint
        self._weights = weights

    def loss(self, batch: FlowBatch) -> np.ndarray:
        losses = _compiled(self._blueprint, Pi0.loss)(self._weights, spread(batch, self._blueprint.mesh))
        return OwnRows(losses).numpy()[: len(batch.velocity)]

    def sample(self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray) -> np.ndarray:
        rows = spread((observation, noise), self._blueprint.mesh)
        return OwnRows(_compiled(self._blueprint, Pi0.sample)(self._weights, *rows, time_embeddings)).numpy()[
            : len(noise)
        ]


def load_network(blueprint: Blueprint, weights: Source) -> JaxNetwork:
    return JaxNetwork(blueprint, load_arrays(blueprint, blueprint.leaves, weights))


@functools.cache
def _compiled(blueprint: Blueprint, method: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(blueprint: Blueprint, weights: Arrays, *args: Any) -> jax.Array:
        return by_rows(method(Pi0({name: Frozen(array) for name, array in weights.items()}, blueprint), *args))

    return compile_for(blueprint, run)
