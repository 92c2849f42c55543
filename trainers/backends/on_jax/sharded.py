"""Arrays on a mesh of devices, which may belong to several processes. Without a mesh, all of this does nothing."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from trainers.backends.interface import Blueprint
from trainers.core.leaves import Leaf
from trainers.core.sharding import Meeting, Mesh, Team, shard_axis

ROWS = PartitionSpec(("replica", "shard"))


def join(meeting: Meeting, team: Team) -> None:
    # XLA would share out the tuning of kernels, and wait for good on a process that has found the program in its cache.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    address = f"{meeting.host}:{meeting.port}"
    jax.distributed.initialize(
        address, team.size, team.rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def gather(values: Sequence[float]) -> list[float]:
    return multihost_utils.process_allgather(np.asarray(values, np.float32), tiled=True).tolist()


@functools.cache
def device_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))[: mesh.devices]
    return jax.sharding.Mesh(np.reshape(np.array(devices), (mesh.replicas, mesh.shards)), ("replica", "shard"))


@functools.cache
def shardings(blueprint: Blueprint) -> dict[str, NamedSharding]:
    """For each leaf on a mesh, the sharding of the arrays in which its slices are held."""
    mesh = blueprint.mesh
    assert mesh is not None

    def spec(leaf: Leaf) -> PartitionSpec:
        held = attrs.evolve(leaf, slice_shape=leaf.slice_shape[1:]) if is_paired(leaf, blueprint) else leaf
        is_whole = blueprint.is_mirrored and (mesh.shards == 1 or not leaf.trained)
        axis = None if is_whole else shard_axis(held, mesh.shards)
        return PartitionSpec(*() if axis is None else (*[None] * axis, "shard"))

    return {leaf.name: NamedSharding(device_mesh(mesh), spec(leaf)) for leaf in blueprint.leaves}


def is_paired(leaf: Leaf, blueprint: Blueprint) -> bool:
    """Whether a leaf's slices are held as lists of their two members."""
    return leaf.paired and blueprint.passes_are_local


def whole(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Gather a whole array onto this process's first device."""
    return array if mesh is None else _gatherer(mesh)(array).block_until_ready().addressable_data(0)


def spread(rows: Any, mesh: Mesh | None) -> Any:
    """Place this process's rows on the mesh, as its part of the whole batch.

    The last row is repeated until the rows split evenly.
    """
    if mesh is None:
        return rows
    sharding = NamedSharding(device_mesh(mesh), ROWS)

    def place(array: np.ndarray) -> jax.Array:
        if missing := -len(array) % len(sharding.addressable_devices):
            array = np.concatenate([array, array[[-1] * missing]])
        shape = (len(array) * jax.process_count(), *array.shape[1:])
        return jax.make_array_from_process_local_data(sharding, array, shape)

    return jax.tree.map(place, rows)


class OwnRows:
    """This process's rows of a result, which are waited for only when they are read."""

    def __init__(self, array: jax.Array) -> None:
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        self._pieces = jax.copy_to_host_async([shard.data for shard in shards])  # each copy takes a millisecond

    def numpy(self) -> np.ndarray:
        return np.concatenate(self._pieces)

    def tolist(self) -> Any:
        return self.numpy().tolist()


# Within compiled code. Left to itself, the compiler may move activations between devices in place of weights.


def is_spread() -> bool:
    """Whether the compiler spreads the code that is being traced. Code that is written for each device is not."""
    return bool(jax.sharding.get_abstract_mesh().auto_axes)


def by_rows(arrays: Any) -> Any:
    return jax.lax.with_sharding_constraint(arrays, ROWS) if is_spread() else arrays


def gathered(weight: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(weight, PartitionSpec()) if is_spread() else weight


def by_shards(slices: Any, name: str, blueprint: Blueprint) -> Any:
    """Constrain slices of the leaf called `name` to that leaf's sharding."""
    return jax.lax.with_sharding_constraint(slices, shardings(blueprint)[name]) if is_spread() else slices


@functools.cache
def _gatherer(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(device_mesh(mesh), PartitionSpec()))
