"""Arrays on a mesh of devices, which may belong to several processes. Without a mesh, all of this does nothing."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from trainers.backend import Blueprint
from trainers.leaves import Leaf
from trainers.sharding import Meeting, Mesh, Team, shard_axis

_ROWS = PartitionSpec(("replica", "shard"))


def join(meeting: Meeting, team: Team) -> None:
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


def sharding_of(leaf: Leaf, mesh: Mesh | None) -> NamedSharding | None:
    if mesh is None:
        return None
    axis = shard_axis(leaf, mesh.shards)
    names = () if axis is None else (*[None] * (axis + (leaf.num_layers is not None)), "shard")
    return NamedSharding(device_mesh(mesh), PartitionSpec(*names))


def from_slices(leaf: Leaf, slices: Iterable[np.ndarray], sharding: NamedSharding, dtype: Any) -> jax.Array:
    """The host keeps only what this process's devices will hold."""
    indices = {str(index): index for index in sharding.addressable_devices_indices_map(leaf.shape).values()}
    parts = {name: np.empty(sharding.shard_shape(leaf.shape), dtype) for name in indices}
    for layer, piece in zip(leaf.layers, slices, strict=True):
        for name, index in indices.items():
            assert index is not None
            parts[name][... if layer is None else layer] = piece[index if layer is None else index[1:]]
    return jax.make_array_from_callback(leaf.shape, sharding, lambda index: jax.numpy.array(parts[str(index)]))


def whole_slice(array: jax.Array, layer: int | None, mesh: Mesh | None) -> jax.Array:
    """On this process's first device."""
    if mesh is None:
        return array if layer is None else array[layer]
    return _slicer(mesh)(array, layer).block_until_ready().addressable_data(0)


def spread(rows: Any, mesh: Mesh | None) -> Any:
    """This process's rows of a batch, as its part of the whole one. The last is repeated until they split evenly."""
    if mesh is None:
        return rows
    sharding = NamedSharding(device_mesh(mesh), _ROWS)

    def place(array: np.ndarray) -> jax.Array:
        if missing := -len(array) % len(sharding.addressable_devices):
            array = np.concatenate([array, array[[-1] * missing]])
        shape = (len(array) * jax.process_count(), *array.shape[1:])
        return jax.make_array_from_process_local_data(sharding, array, shape)

    return jax.tree.map(place, rows)


class OwnRows:
    """This process's rows of a result, which are waited for only when they are read."""

    def __init__(self, array: jax.Array) -> None:
        self._array = array

    def numpy(self) -> np.ndarray:
        shards = sorted(self._array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    def tolist(self) -> Any:
        return self.numpy().tolist()


# Within compiled code. Left to itself, the compiler may move activations between devices in place of weights.


def by_rows(arrays: Any) -> Any:
    return arrays if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(arrays, _ROWS)


def gathered(weight: jax.Array) -> jax.Array:
    return (
        weight if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(weight, PartitionSpec())
    )


def by_shards(arrays: dict[str, jax.Array], blueprint: Blueprint) -> dict[str, jax.Array]:
    if blueprint.mesh is None:
        return arrays
    shardings = {leaf.name: sharding_of(leaf, blueprint.mesh) for leaf in blueprint.leaves if leaf.name in arrays}
    return jax.lax.with_sharding_constraint(arrays, shardings)


@functools.cache
def _slicer(mesh: Mesh) -> Any:
    return jax.jit(
        lambda array, layer: array if layer is None else array[layer],
        out_shardings=NamedSharding(device_mesh(mesh), PartitionSpec()),
    )
