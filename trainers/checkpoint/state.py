"""Saving a learner's state, and finding it again. Both backends use the same names."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

import registry
from robots.files import new_folder, write_bytes, write_json
from trainers.backend import Group, Learner
from trainers.checkpoint.folder import CONFIG, FORMAT_VERSION, MANIFEST, Checkpoint, abridged
from trainers.checkpoint.store import CheckpointError, Entry, write_tree
from trainers.leaves import Leaf, Source

_MOMENTS: tuple[Group, ...] = ("adam_mu", "adam_nu")


@attrs.frozen(kw_only=True)
class Contents:
    """What an algorithm puts into a checkpoint.

    Attributes:
        files: Whatever serving needs besides the weights, by path within the checkpoint.
        facts: What a resumed run needs to know, for the manifest.
    """

    learner: Learner
    leaves: Sequence[Leaf]
    files: Mapping[str, bytes]
    facts: Mapping[str, Any]


def save(destination: Path, step: int, config: registry.TrainConfig, contents: Contents) -> None:
    """Write a checkpoint, which appears under its name only when it is whole."""

    def entries(group: Group, under: str, leaves: Sequence[Leaf]) -> list[Entry]:
        return [
            Entry(f"{under}/{leaf.name}", leaf, functools.partial(contents.learner.read, group, leaf))
            for leaf in leaves
        ]

    has_ema = config.ema_decay is not None
    trained = [leaf for leaf in contents.leaves if leaf.trained]
    # Without an EMA the served weights are the live ones, and are not written twice.
    groups: tuple[Group, ...] = ("params", *_MOMENTS) if has_ema else _MOMENTS
    trees = {
        "params": entries("ema" if has_ema else "params", "params", contents.leaves),
        "train_state": [entry for group in groups for entry in entries(group, group, trained)],
    }
    files = {CONFIG: registry.to_json(config).encode(), **contents.files}
    with new_folder(destination) as folder:
        for name, content in files.items():
            write_bytes(folder / name, content)
        manifest = {
            "format": "trainbook",
            "format_version": FORMAT_VERSION,
            "step": step,
            **contents.facts,
            "files": {
                name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
            },
            "arrays": {name: write_tree(folder / name, tree) for name, tree in trees.items()},
        }
        write_json(folder / MANIFEST, manifest)


def saved_state(checkpoint: Checkpoint, leaves: Sequence[Leaf], *, with_ema: bool) -> dict[Group, Source]:
    """The sources from which a learner continues. An EMA that was off starts at the live weights."""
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

    groups: tuple[Group, ...] = ("params", *_MOMENTS)
    state = {group: source(group) for group in groups}
    if with_ema:
        state["ema"] = checkpoint.weights
    return state
