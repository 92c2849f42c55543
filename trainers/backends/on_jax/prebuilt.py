"""A served module is built once, and not in each program. So it can rearrange its weights."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax.weights import Held, Weight
from trainers.core.batch import Arrays
from trainers.core.leaves import SliceKey
from trainers.core.pointers import resolve

Bind = Callable[[Blueprint, Any, jax.Array], Any]
"""Within compiled code, makes the module from the arrays that a network holds, and a seed."""

_SMALL = 8192  # values. Such weights share one array, as the host takes time to hand over each.


def prebuilt(blueprint: Blueprint, slices: Iterable[tuple[SliceKey, Held]]) -> tuple[Arrays, Bind]:
    """The module's arrays, and the way back from them."""
    axes = {leaf.name: leaf.input_axis for leaf in blueprint.leaves}
    module = resolve(blueprint.builder)({key: Weight.served(held, axes[key[0]]) for key, held in slices}, blueprint)
    arrays, form = jax.tree.flatten(module)
    small = {place: own for place, own in enumerate(arrays) if own.size <= _SMALL and own.dtype == blueprint.dtype}
    large = {place: own for place, own in enumerate(arrays) if place not in small}
    joined = jnp.concatenate([jnp.empty(0, blueprint.dtype), *map(jnp.ravel, small.values())])
    return (large, joined), _binder(form, tuple((place, own.shape) for place, own in small.items()))


@functools.cache  # so that networks of one form share their programs
def _binder(form: Any, shapes: tuple[tuple[int, tuple[int, ...]], ...]) -> Bind:
    def bind(_blueprint: Blueprint, held: Arrays, _seed: jax.Array) -> Any:
        (large, joined), small, end = held, {}, 0
        for place, shape in shapes:
            start, end = end, end + math.prod(shape)
            small[place] = joined[start:end].reshape(shape)
        return form.unflatten(jax.tree.leaves(large | small))

    return bind
