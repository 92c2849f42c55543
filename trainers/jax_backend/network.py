"""A model with its weights on the device, for evaluation and serving."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainers.backend import Blueprint, TrainingBatch
from trainers.jax_backend.device import compile_for
from trainers.jax_backend.layers import Frozen
from trainers.jax_backend.pi0 import Pi0
from trainers.jax_backend.pi0_fast import Pi0Fast
from trainers.jax_backend.sharded import OwnRows, by_rows, from_slices, sharding_of, spread
from trainers.leaves import Leaf, Source, assemble
from trainers.pi0.fast_inputs import Decoding
from trainers.pi0.inputs import Observation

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


def build_model(variables: Mapping[str, nnx.Variable], blueprint: Blueprint) -> Any:
    return (Pi0 if blueprint.architecture.expert else Pi0Fast)(variables, blueprint)


class JaxNetwork:
    def __init__(self, blueprint: Blueprint, weights: Arrays) -> None:
        self._blueprint = blueprint
        self._weights = weights

    def loss(self, batch: TrainingBatch) -> np.ndarray:
        return self._run("loss", (batch,))

    def sample(self, observation: Observation, noise: np.ndarray, time_embeddings: np.ndarray) -> np.ndarray:
        return self._run("sample", (observation, noise), time_embeddings)

    def generate(self, plan: Decoding) -> np.ndarray:
        return self._run("generate", (plan,))

    def _run(self, method: str, rows: tuple, *shared: np.ndarray) -> np.ndarray:
        result = _compiled(self._blueprint, method)(self._weights, *spread(rows, self._blueprint.mesh), *shared)
        return OwnRows(result).numpy()[: len(jax.tree.leaves(rows)[0])]


def load_network(blueprint: Blueprint, weights: Source) -> JaxNetwork:
    return JaxNetwork(blueprint, load_arrays(blueprint, blueprint.leaves, weights))


@functools.cache
def _compiled(blueprint: Blueprint, method: str) -> Callable[..., jax.Array]:
    def run(blueprint: Blueprint, weights: Arrays, *args: Any) -> jax.Array:
        model = build_model({name: Frozen(array) for name, array in weights.items()}, blueprint)
        return by_rows(getattr(model, method)(*args))

    return compile_for(blueprint, run)
