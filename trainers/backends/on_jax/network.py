"""A model with its weights on the device, for evaluation and serving."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robots.transforms.images import Resampler
from trainers.backends.interface import Blueprint
from trainers.backends.on_jax import plain
from trainers.backends.on_jax.device import compile_for, keep_compiled_code
from trainers.backends.on_jax.packed import Packed
from trainers.backends.on_jax.prebuilt import Bind, prebuilt
from trainers.backends.on_jax.resampling import resample
from trainers.backends.on_jax.sharded import OwnRows, by_rows, is_paired, shardings, spread
from trainers.backends.on_jax.weights import Held, Weight
from trainers.core.batch import Arrays
from trainers.core.leaves import Leaf, SliceKey, Source
from trainers.core.pointers import resolve

HeldSlices = dict[SliceKey, Held]


def load_slices(blueprint: Blueprint, leaves: Iterable[Leaf], source: Source) -> Iterator[tuple[SliceKey, Held]]:
    keep_compiled_code()
    if blueprint.plain:
        plain.binder(blueprint)
    for leaf in leaves:
        dtype = jnp.dtype(leaf.held_type(blueprint.dtype))
        sharding = shardings(blueprint)[leaf.name] if blueprint.mesh else None
        for key, piece in zip(leaf.keys, source(leaf), strict=True):
            held = list(piece) if is_paired(leaf, blueprint) else piece
            yield key, jax.tree.map(functools.partial(_on_device, sharding, dtype), held)


def _on_device(sharding: jax.sharding.Sharding | None, dtype: Any, piece: np.ndarray) -> jax.Array:
    def copy(index: Any = ...) -> jax.Array:
        """Copy a part to the device.

        On a CPU it might otherwise share the source's memory, which an update overwrites.
        """
        return jnp.array(piece[index], copy=True).astype(dtype).block_until_ready()

    return copy() if sharding is None else jax.make_array_from_callback(piece.shape, sharding, copy)


def _built(blueprint: Blueprint, weights: HeldSlices, seed: jax.Array) -> Any:
    if not blueprint.plain:
        return resolve(blueprint.builder)({key: Weight(held) for key, held in weights.items()}, blueprint)
    module = plain.binder(blueprint)(weights, seed)
    module.eval()
    return module


class JaxNetwork:
    """Runs a module's methods without gradients, each as one compiled program."""

    def __init__(self, blueprint: Blueprint, weights: Arrays, bind: Bind = _built) -> None:
        self._blueprint, self._weights, self._bind = blueprint, weights, bind
        self._is_busy = False
        self.resampler: Resampler | None = self._resample if jax.default_backend() == "gpu" else None

    def call(self, method: str, *rows: Arrays, seed: int = 0, **shared: Any) -> np.ndarray:
        blueprint = self._blueprint
        arrays = {name: value for name, value in shared.items() if isinstance(value, np.ndarray)}
        run = _compiled(blueprint, self._bind, method, tuple(item for item in shared.items() if item[0] not in arrays))
        inputs = plain.seed_for(blueprint, seed), spread(rows, blueprint.mesh), arrays
        try:
            self._is_busy = True
            result = run(self._weights, inputs if blueprint.mesh else Packed.of(inputs))
            return OwnRows(result).numpy()[: len(jax.tree.leaves(rows)[0])]
        finally:
            self._is_busy = False

    def _resample(self, picture: np.ndarray, rows: int, columns: int) -> np.ndarray | None:
        """JAX runs programs in turn, so a busy card would keep a request waiting for another client's chunk."""
        return None if self._is_busy else resample(picture, rows, columns)


def load_network(blueprint: Blueprint, weights: Source) -> JaxNetwork:
    slices = load_slices(blueprint, blueprint.leaves, weights)
    if blueprint.plain or blueprint.mesh or not blueprint.options.served:
        return JaxNetwork(blueprint, dict(slices))
    return JaxNetwork(blueprint, *prebuilt(blueprint, slices))


@functools.cache
def _compiled(
    blueprint: Blueprint, bind: Bind, method: str, constants: tuple[tuple[str, Hashable], ...]
) -> Callable[..., jax.Array]:
    def run(blueprint: Blueprint, weights: Arrays, inputs: Any) -> jax.Array:
        seed, rows, arrays = inputs if blueprint.mesh else inputs.opened()
        return by_rows(getattr(bind(blueprint, weights, seed), method)(*rows, **arrays, **dict(constants)))

    return compile_for(blueprint, run)
