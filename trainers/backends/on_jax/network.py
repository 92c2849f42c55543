"""A model with its weights on the device, for evaluation and serving."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainers.backends.interface import Blueprint, TrainingBatch
from trainers.backends.on_jax.device import compile_for, keep_compiled_code
from trainers.backends.on_jax.sharded import OwnRows, by_rows, sharding_of, spread
from trainers.backends.on_jax.weights import Held, Slices, Weight
from trainers.core.leaves import Leaf, SliceKey, Source
from trainers.models.pi0.fast_inputs import Decoding
from trainers.models.pi0.inputs import Observation
from trainers.models.pi0.on_jax.pi0 import Pi0
from trainers.models.pi0.on_jax.pi0_fast import Pi0Fast
from trainers.models.pi0.table import is_gate_up

Arrays = dict[SliceKey, Held]


def load_slices(blueprint: Blueprint, leaves: Iterable[Leaf], source: Source) -> Iterator[tuple[SliceKey, Held]]:
    keep_compiled_code()
    for leaf in leaves:
        dtype, sharding = jnp.float32 if leaf.trained else jnp.dtype(blueprint.dtype), sharding_of(leaf, blueprint.mesh)
        for key, piece in zip(leaf.keys, source(leaf), strict=True):
            held = list(piece) if sharding is None and is_gate_up(leaf) else piece
            yield key, jax.tree.map(functools.partial(_on_device, sharding, dtype), held)


def _on_device(sharding: jax.sharding.Sharding | None, dtype: Any, piece: np.ndarray) -> jax.Array:
    def copy(index: Any = ...) -> jax.Array:
        """On a CPU the device may otherwise share, and an update overwrite, the source's memory."""
        return jnp.array(piece[index], copy=True).astype(dtype).block_until_ready()

    return copy() if sharding is None else jax.make_array_from_callback(piece.shape, sharding, copy)


def build_model(slices: Slices, blueprint: Blueprint) -> Any:
    return (Pi0 if blueprint.architecture.expert else Pi0Fast)(slices, blueprint)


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
    return JaxNetwork(blueprint, dict(load_slices(blueprint, blueprint.leaves, weights)))


@functools.cache
def _compiled(blueprint: Blueprint, method: str) -> Callable[..., jax.Array]:
    def run(blueprint: Blueprint, weights: Arrays, *args: Any) -> jax.Array:
        model = build_model({key: Weight(array) for key, array in weights.items()}, blueprint)
        return by_rows(getattr(model, method)(*args))

    return compile_for(blueprint, run)
