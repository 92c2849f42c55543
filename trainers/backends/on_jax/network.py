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


class JaxNetwork:
    """Runs a module's methods without gradients, each as one compiled program."""

    resampler: Resampler | None = None  # a request with a new size of picture would wait for the compiler

    def __init__(self, blueprint: Blueprint, weights: HeldSlices) -> None:
        self._blueprint = blueprint
        self._weights = weights

    def call(self, method: str, *rows: Arrays, seed: int = 0, **shared: Any) -> np.ndarray:
        blueprint = self._blueprint
        arrays = {name: value for name, value in shared.items() if isinstance(value, np.ndarray)}
        run = _compiled(blueprint, method, tuple(item for item in shared.items() if item[0] not in arrays))
        inputs = plain.seed_for(blueprint, seed), spread(rows, blueprint.mesh), arrays
        result = run(self._weights, inputs if blueprint.mesh else Packed.of(inputs))
        return OwnRows(result).numpy()[: len(jax.tree.leaves(rows)[0])]


def load_network(blueprint: Blueprint, weights: Source) -> JaxNetwork:
    axes, slices = _input_axes(blueprint), load_slices(blueprint, blueprint.leaves, weights)
    return JaxNetwork(blueprint, {key: jnp.moveaxis(own, axes[key], 0) if key in axes else own for key, own in slices})


def _input_axes(blueprint: Blueprint) -> dict[SliceKey, int]:
    """A served model holds these axes first. A product would otherwise copy the weight at each use."""
    leaves = blueprint.leaves if blueprint.options.served else ()
    return {key: leaf.input_axis for leaf in leaves if leaf.input_axis for key in leaf.keys}


@functools.cache
def _compiled(
    blueprint: Blueprint, method: str, constants: tuple[tuple[str, Hashable], ...]
) -> Callable[..., jax.Array]:
    def run(blueprint: Blueprint, weights: HeldSlices, inputs: Any) -> jax.Array:
        seed, rows, arrays = inputs if blueprint.mesh else inputs.opened()
        if blueprint.plain:
            module = plain.binder(blueprint)(weights, seed)
            module.eval()
        else:
            axes = _input_axes(blueprint)
            slices = {key: Weight(array, input_axis=axes.get(key)) for key, array in weights.items()}
            module = resolve(blueprint.builder)(slices, blueprint)
        return by_rows(getattr(module, method)(*rows, **arrays, **dict(constants)))

    return compile_for(blueprint, run)
