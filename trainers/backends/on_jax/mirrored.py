"""Shards only the optimizer's work. Passes run on whole copies of the weights and the gradient sum, as on one device.

Except while the gradient is read, each device has a sum of its own. Those lie along a new first axis.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from registry.schema import AdamW
from trainers.backends.interface import Blueprint, Group, Objective, Pending
from trainers.backends.on_jax.learner import JaxLearner, accumulated, compiled, in_runs
from trainers.backends.on_jax.network import HeldSlices
from trainers.backends.on_jax.sharded import ROWS, device_mesh, gathered, shardings
from trainers.core.batch import Arrays
from trainers.core.leaves import SliceKey, Source

_WHOLE = PartitionSpec()


class MirroredLearner(JaxLearner):
    """Gathers the weights and reduces the gradient once a step."""

    _is_reduced = True
    _mirror: HeldSlices | None = None

    def apply(self, learning_rate: float, gradient_scale: float | jax.Array) -> None:
        self._mirror = None
        super().apply(learning_rate, gradient_scale)
        self._unreduce()  # while the optimizer runs, or the device would wait for the host before the next pass

    def _pass(self) -> Callable[..., Any]:
        self._unreduce()
        return compiled(self.blueprint, _on_each_device, static_argnums=0, donate_argnums=1)

    def _unreduce(self) -> None:
        if self._is_reduced:
            self._convert_gradient(_unreduced)
        self._is_reduced = False

    def _reduce(self) -> None:
        if not self._is_reduced:
            self._convert_gradient(_reduced)
        self._is_reduced = True

    def _readable(self, group: str) -> HeldSlices:
        if self.blueprint.mesh is None or self.blueprint.mesh.shards == 1:
            return self._group(group)
        if group != "params":
            self._mirror = None  # whose memory is needed
            return self._gathered(group)
        self._mirror = self._mirror or self._gathered(group)
        return self._mirror

    def _gathered(self, group: str) -> HeldSlices:
        runs = (self._converted(_whole, group, keys) for keys in in_runs(self._state))
        return {key: held for run in runs for key, held in run.items()}

    def _convert_gradient(self, function: Callable[..., HeldSlices]) -> None:
        """Without shards, a sum stays in its buffer. With them, one run at a time is held twice."""
        for keys in in_runs(self._state):
            for key, held in self._converted(function, "gradient", keys, donate_argnums=0).items():
                self._state[key]["gradient"] = held

    def _converted(
        self, function: Callable[..., HeldSlices], group: str, keys: Mapping[SliceKey, SliceKey], **options: Any
    ) -> HeldSlices:
        new = compiled(self.blueprint, function, **options)({at: self._state[key][group] for at, key in keys.items()})
        return {key: new[at] for at, key in keys.items()}


def learner_for(
    blueprint: Blueprint, optimizer: AdamW, ema_decay: float | None, state: Mapping[Group, Source], step: int
) -> JaxLearner:
    return (MirroredLearner if blueprint.is_mirrored else JaxLearner)(blueprint, optimizer, ema_decay, state, step)


def _whole(blueprint: Blueprint, slices: HeldSlices) -> HeldSlices:
    halved = blueprint.halved

    def whole(key: SliceKey, array: jax.Array) -> jax.Array:
        return gathered(array.astype(jnp.bfloat16) if key[0] in halved else array)

    return {key: jax.tree.map(functools.partial(whole, key), held) for key, held in slices.items()}


def _on_each_device(blueprint: Blueprint, objective: Objective, *arrays: Arrays) -> tuple[HeldSlices, Any, Pending]:
    def run(totals: HeldSlices, *others: Any) -> tuple[HeldSlices, Any, Pending]:
        totals, buffers, results = accumulated(blueprint, objective, jax.tree.map(lambda own: own[0], totals), *others)
        return jax.tree.map(lambda own: own[None], totals), buffers, results

    return _mapped(blueprint, run, (ROWS, _WHOLE, ROWS, _WHOLE, _WHOLE), (ROWS, _WHOLE, ROWS))(*arrays)


def _reduced(blueprint: Blueprint, totals: HeldSlices) -> HeldSlices:
    """Each device's shard of the mean of all devices' sums."""

    def reduced(axis: int | None, total: jax.Array) -> jax.Array:
        if axis is None:
            return jax.lax.pmean(total[0], ("replica", "shard"))
        own = jax.lax.psum_scatter(total[0], "shard", scatter_dimension=axis, tiled=True)
        return jax.lax.pmean(own, "replica") / jax.lax.axis_size("shard")

    return _by_slice(blueprint, reduced, totals, from_shards=False)


def _unreduced(blueprint: Blueprint, gradient: HeldSlices) -> HeldSlices:
    """Sums for each device that `_reduced` turns into `gradient` again."""

    def unreduced(axis: int | None, own: jax.Array) -> jax.Array:
        if axis is None:
            return own[None]
        shards, start = jax.lax.axis_size("shard"), jax.lax.axis_index("shard") * own.shape[axis]
        zeros = jnp.zeros_like(jnp.concatenate([own] * shards, axis))
        return jax.lax.dynamic_update_slice_in_dim(zeros, shards * own, start, axis)[None]

    return _by_slice(blueprint, unreduced, gradient, from_shards=True)


def _by_slice(
    blueprint: Blueprint, function: Callable[[int | None, jax.Array], jax.Array], slices: HeldSlices, from_shards: bool
) -> HeldSlices:
    """Have each device turn its shard of each slice into a sum of its own, or the other way, given the sharded axis."""

    def converted(spec: PartitionSpec, held: Any) -> Any:
        own = functools.partial(function, len(spec) - 1 if len(spec) else None)
        before, after = (spec, ROWS) if from_shards else (ROWS, spec)
        return jax.tree.map(_mapped(blueprint, own, before, after), held)

    return {key: converted(shardings(blueprint)[key[0]].spec, held) for key, held in slices.items()}


def _mapped(blueprint: Blueprint, function: Callable[..., Any], before: Any, after: Any) -> Callable[..., Any]:
    mesh = device_mesh(blueprint.mesh)
    return jax.shard_map(function, mesh=mesh, in_specs=before, out_specs=after, check_vma=False)
