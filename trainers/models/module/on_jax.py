"""Trying out a user's Flax NNX module, and reading the checkpoints that their own code has saved."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from trainers.backends.interface import Blueprint
from trainers.backends.on_jax import plain
from trainers.checkpoint.store import CheckpointError
from trainers.core.batch import Batch
from trainers.models.module.contract import Trial, WatchedBatch, check_buffers

MODULE, MODULE_NAME = nnx.Module, "flax.nnx.Module"


def aliases(module: nnx.Module) -> dict[str, list[str]]:
    """The further names of tied weights. There are none, as an NNX state has a shared variable only once."""
    return {}


def trial(module: nnx.Module, blueprint: Blueprint, method: str, batch: Batch, *, training: bool) -> Trial:
    """Try a method of the module by tracing it, as compiling would. Nothing is computed."""
    graph, state = nnx.split(module)
    found: list[Trial] = []

    def trace(state: nnx.State, batch: Batch) -> None:
        traced, watched = nnx.merge(graph, state), WatchedBatch(batch)
        traced.train() if training else traced.eval()
        before, result = plain.values_of(traced), getattr(traced, method)(watched)
        check_buffers(module, before, after := plain.values_of(traced))
        changes = any(value is not before[name] for name, value in after.items())
        found.append(Trial(result.shape if isinstance(result, jax.Array) else None, changes, watched.keys_read))

    jax.eval_shape(trace, state, batch)
    return found[0]


def read_orbax(folder: Path) -> dict[str, np.ndarray]:
    """The arrays of an orbax checkpoint by dotted path, on the host, whatever devices they were saved from."""
    import orbax.checkpoint as ocp

    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            stored: Any = checkpointer.metadata(folder.absolute()).item_metadata
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored.tree)
            tree = checkpointer.restore(folder.absolute(), args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    except Exception as error:  # each of its layers raises its own
        raise CheckpointError(f"orbax cannot read {folder}: {error}. Copy the whole folder again.") from error
    return {plain.name_of(path): np.asarray(value) for path, value in jax.tree.leaves_with_path(tree)}
