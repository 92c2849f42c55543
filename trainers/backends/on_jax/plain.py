"""Supports an ordinary NNX module, which makes its own weights: lists its leaves, and binds arrays to them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.core.leaves import Leaf, SliceKey
from trainers.core.pointers import resolve


def construct(blueprint: Blueprint) -> nnx.Module:
    """The module as its own constructor makes it, from the blueprint's seed. It computes in the blueprint's type."""
    module = resolve(blueprint.builder)(blueprint, rngs=nnx.Rngs(blueprint.seed_at()))
    for _, layer in (
        nnx.iter_modules(module) if blueprint.dtype == "bfloat16" and isinstance(module, nnx.Module) else ()
    ):
        if hasattr(layer, "param_dtype") and getattr(layer, "dtype", ...) is None:  # which would follow its weights
            layer.dtype = jnp.bfloat16  # type: ignore[attr-defined]
    return module


def leaves_of(module: nnx.Module) -> list[Leaf]:
    """The leaves of a module.

    Each `nnx.Param` is trained. All other arrays are buffers, but for the state of the random generators.
    """
    trained = {name for name, _, item in _items(nnx.state(module)) if isinstance(item, nnx.Param)}
    return [
        Leaf(
            name=name,
            slice_shape=array.shape,
            trained=name in trained,
            buffer=name not in trained,
            dtype=array.dtype.name,
        )
        for name, array in values_of(module).items()
    ]


def values_of(module: nnx.Module) -> dict[str, jax.Array]:
    """The present value of each of the module's leaves."""
    return {name: value for name, value, item in _items(nnx.state(module)) if not isinstance(item, nnx.RngState)}


def arrays_of(module: nnx.Module) -> dict[str, np.ndarray]:
    return {name: np.asarray(value) for name, value in values_of(module).items()}


@functools.cache
def binder(blueprint: Blueprint) -> Callable[[Mapping[SliceKey, jax.Array], jax.Array], nnx.Module]:
    """A function that builds the module from its leaves' arrays and a seed. Ask for it first outside compiled code."""
    graph, state = nnx.split(construct(blueprint))
    items = [(name, type(item), jnp.shape(value)) for name, value, item in _items(state)]
    structure: Any = jax.tree.structure(state)

    def bind(arrays: Mapping[SliceKey, jax.Array], seed: jax.Array) -> nnx.Module:
        def value(number: int, name: str, kind: type, shape: tuple[int, ...]) -> jax.Array:
            if issubclass(kind, nnx.RngKey):
                return jax.random.split(jax.random.fold_in(jax.random.key(seed), number), shape)
            return jnp.zeros(shape, jnp.uint32) if issubclass(kind, nnx.RngCount) else arrays[name, None]

        return nnx.merge(graph, structure.unflatten([value(number, *item) for number, item in enumerate(items)]))

    return bind


def seed_for(blueprint: Blueprint, *position: int) -> np.ndarray | None:
    """The seed of one pass, as compiled code takes it. Only a plain module draws."""
    return np.array(blueprint.seed_at(*position), np.int32) if blueprint.plain else None


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _items(state: nnx.State) -> Iterator[tuple[str, Any, Any]]:
    """The name and the array of each item of a state, with the item. They come in the order of its leaves."""
    for path, item in jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        for value in jax.tree.leaves(item):
            yield name_of(path), value, item
