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
from trainers.leaves import Leaf, Source, assemble
from trainers.pi0.inputs import FlowBatch, Observation

Arrays = dict[str, jax.Array]


def load_arrays(blueprint: Blueprint, leaves: Iterable[Leaf], source: Source) -> Arrays:
    def load(leaf: Leaf) -> jax.Array:
        # A copy: on a CPU the device may otherwise share, and an update overwrite, the source's memory.
        array = jnp.array(assemble(leaf, source(leaf)), copy=True)
        return array.astype(jnp.float32 if leaf.trained else blueprint.dtype).block_until_ready()

    return {leaf.name: load(leaf) for leaf in leaves}


class JaxNetwork:
    def __init__(self, blueprint: Blueprint, weights: Arrays) -> None:
        self._blueprint = blueprint
        self._weights = weights

    def loss(self, batch: FlowBatch) -> np.ndarray:
        return np.array(_compiled(self._blueprint, Pi0.loss)(self._weights, batch))

    def sample(self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray) -> np.ndarray:
        return np.array(_compiled(self._blueprint, Pi0.sample)(self._weights, observation, noise, time_embeddings))


def load_network(blueprint: Blueprint, weights: Source) -> JaxNetwork:
    return JaxNetwork(blueprint, load_arrays(blueprint, blueprint.leaves, weights))


@functools.cache
def _compiled(blueprint: Blueprint, method: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(blueprint: Blueprint, weights: Arrays, *args: Any) -> jax.Array:
        return method(Pi0({name: Frozen(array) for name, array in weights.items()}, blueprint), *args)

    return compile_for(blueprint, run)
