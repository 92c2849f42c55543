"""Saving a learner's state, and finding it again. Both backends use the same names."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

import registry
from robots.errors import abridged
from robots.files import write_bytes, write_json
from trainers.backends.interface import Group, Learner
from trainers.checkpoint.folder import CONFIG, MANIFEST, Checkpoint
from trainers.checkpoint.manifest import FORMAT, FORMAT_VERSION, Facts, checksum, file_record
from trainers.checkpoint.store import METADATA, CheckpointError, Written, close_tree, write_slice
from trainers.core.leaves import Leaf, Source
from trainers.core.sharding import Team
from trainers.errors import DivergedError
from trainers.system import host, watchdog
from trainers.system.threads import in_background, map_ahead

_MOMENTS: tuple[Group, ...] = ("adam_mu", "adam_nu")
_GROUPS: tuple[Group, ...] = ("params", *_MOMENTS)
_TREES = ("params", "train_state")
_SHARE_OF_HOST_MEMORY = 0.6


@attrs.frozen(kw_only=True)
class Attachments:
    """What an algorithm puts into a checkpoint besides the arrays.

    Attributes:
        files: Whatever serving needs, by path within the checkpoint.
        facts: What a resumed run needs to know, for the manifest.
    """

    files: Mapping[str, bytes]
    facts: Facts


class _Slice(NamedTuple):
    """One slice of a learner's state, and its place in the checkpoint."""

    learner: Learner
    tree: str
    path: str
    group: Group
    leaf: Leaf
    layer: int | None

    @property
    def most_bytes(self) -> int:
        return 4 * math.prod(self.leaf.slice_shape)


def write_arrays(
    folder: Path, served: Learner, others: Mapping[str, Learner], config: registry.TrainConfig, team: Team
) -> Future[list[Written]]:
    """Copy the state to the host, and write it in the background.

    What exceeds the buffer is written before this returns.

    The whole team takes part in gathering each slice, and one of its processes writes it.

    Args:
        others: Further learners by name, such as a critic. They keep no moving average, and are not served.
    """
    if not all(math.isfinite(own.norm("params", own.blueprint.trained)) for own in (served, *others.values())):
        raise DivergedError("The weights have overflowed, so they were not saved. Lower the learning rate.")
    slices = list(_served_slices(served, has_ema=config.ema_decay is not None))
    slices += [piece for name, learner in others.items() for piece in _other_slices(name, learner)]
    own = _share(slices, team)
    buffer = config.save_buffer_gb
    budget = _SHARE_OF_HOST_MEMORY * host.available_memory() / team.local_size if buffer is None else buffer * 1e9
    sizes = itertools.accumulate(piece.most_bytes * (piece in own) for piece in reversed(slices))
    unbuffered = sum(size > budget for size in sizes)

    def fetched(pieces: Iterable[_Slice]) -> Iterator[tuple[_Slice, Callable[[], np.ndarray]]]:
        for piece in pieces:
            fetch = piece.learner.fetch(piece.group, piece.leaf, piece.layer)
            if piece in own:
                yield piece, fetch

    def copy(task: tuple[_Slice, Callable[[], np.ndarray]]) -> tuple[_Slice, np.ndarray]:
        return task[0], task[1]()

    def write(task: tuple[_Slice, np.ndarray]) -> Written:
        piece, values = task
        return write_slice(folder / piece.tree, piece.path, piece.leaf, piece.layer, values)

    with watchdog.phase("copying the state for a checkpoint"):
        written = list(watchdog.paced(map_ahead(lambda task: write(copy(task)), fetched(slices[:unbuffered]))))
        held = collections.deque(watchdog.paced(map_ahead(copy, fetched(slices[unbuffered:]))))

    def write_held() -> list[Written]:
        with watchdog.phase("writing a checkpoint"):
            released = (held.popleft() for _ in range(len(held)))  # each slice's memory goes once it is written
            return written + list(watchdog.paced(map_ahead(write, released)))

    return in_background(write_held)


def seal(
    folder: Path,
    step: int,
    config: registry.TrainConfig,
    attachments: Attachments,
    slices: Sequence[Written],
    facts: Facts,
) -> None:
    """Turn a folder of written arrays into a checkpoint, by adding the config, the attachments and the manifest."""
    files = {CONFIG: registry.to_json(config).encode(), **attachments.files}
    for name, content in files.items():
        write_bytes(folder / name, content)
    arrays = {tree: close_tree(folder / tree, (piece for piece in slices if piece.tree == tree)) for tree in _TREES}
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "step": step,
        **attachments.facts,
        **facts,
        "files": {name: file_record(folder / name) for name in (*files, *(f"{tree}/{METADATA}" for tree in _TREES))},
        "arrays": arrays,
    }
    write_json(folder / MANIFEST, manifest | {"sha256": checksum(manifest)})


def _share(slices: Sequence[_Slice], team: Team) -> set[_Slice]:
    """The slices that this process writes. Each goes to the process that has the fewest bytes so far."""
    loads, own = [(0, rank) for rank in range(team.size)], set()
    for piece in sorted(slices, key=lambda piece: -piece.most_bytes):
        _, rank = heapq.heapreplace(loads, (loads[0][0] + piece.most_bytes, loads[0][1]))
        if rank == team.rank:
            own.add(piece)
    return own


def _served_slices(learner: Learner, *, has_ema: bool) -> Iterator[_Slice]:
    # Without an EMA the served weights are the live ones, and are not written twice.
    groups: tuple[Group, ...] = _GROUPS if has_ema else _MOMENTS
    for leaf in learner.blueprint.leaves:
        for layer in leaf.layers:
            yield _Slice(learner, "params", f"params/{leaf.name}", "ema" if has_ema else "params", leaf, layer)
            for group in groups if leaf.trained else ():
                yield _Slice(learner, "train_state", f"{group}/{leaf.name}", group, leaf, layer)


def _other_slices(name: str, learner: Learner) -> Iterator[_Slice]:
    for leaf in learner.blueprint.leaves:
        for group, layer in itertools.product(_GROUPS if leaf.trained else _GROUPS[:1], leaf.layers):
            yield _Slice(learner, "train_state", f"learners/{name}/{group}/{leaf.name}", group, leaf, layer)


def saved_state_of(checkpoint: Checkpoint, name: str) -> dict[Group, Source]:
    """The sources from which a learner that is not served continues."""
    tree = checkpoint.train_state
    if not any(path.startswith(f"learners/{name}/") for path in tree.paths):
        raise CheckpointError(f"{checkpoint.folder} has no learner {name!r}. Resume with the run's own algorithm.")

    def source(group: Group) -> Source:
        return lambda leaf: tree.slices(f"learners/{name}/{group}/{leaf.name}", leaf)

    return {group: source(group) for group in _GROUPS}


def saved_state(checkpoint: Checkpoint, leaves: Sequence[Leaf], *, with_ema: bool) -> dict[Group, Source]:
    """The sources from which the served learner continues. An EMA that was off starts at the live weights."""
    tree = checkpoint.train_state
    paths = set(tree.paths)
    misfits = checkpoint.misfits(leaves)
    misfits += [f"{name} is not in the model" for name in checkpoint.shapes.keys() - {leaf.name for leaf in leaves}]
    misfits += [f"{leaf.name} was frozen" for leaf in leaves if leaf.trained and f"adam_mu/{leaf.name}" not in paths]
    if misfits:
        raise CheckpointError(
            f"{checkpoint.folder} was trained as another model: {abridged(misfits, 3)}. Resume with the --model flags "
            f"that the run was started with, which are in its config.json."
        )

    def source(group: Group) -> Source:
        return lambda leaf: (
            tree.slices(path, leaf) if (path := f"{group}/{leaf.name}") in paths else checkpoint.weights(leaf)
        )

    state = {group: source(group) for group in _GROUPS}
    if with_ema:
        state["ema"] = checkpoint.weights
    return state
