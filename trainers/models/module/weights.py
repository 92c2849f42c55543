"""The weights that a user's module starts from: its constructor's, a checkpoint of ours, or files of the user's own."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from robots.errors import abridged
from trainers.backends.interface import Blueprint
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.names import MANIFEST, saved_steps
from trainers.checkpoint.store import METADATA, CheckpointError
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf, Source
from trainers.models.module.contract import framework
from trainers.models.starting_weights import Start, StoredWeights


@attrs.frozen(kw_only=True)
class ModuleStart(Start):
    """The starting weights of a user's module. Fresh weights are those that the module's constructor makes."""

    blueprint: Blueprint

    def fresh(self) -> Source:
        plain = framework(self.blueprint.options.backend).plain
        arrays = {} if self.stored else plain.arrays_of(plain.construct(self.blueprint))
        return lambda leaf: [arrays[leaf.name]]


@attrs.frozen
class StateDictFile:
    """A safetensors file of a module's `state_dict`. A tied weight may be stored under any one of its names."""

    params_folder: Path
    aliases: Mapping[str, Sequence[str]]

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {leaf: self._file.tensors[name].shape for leaf, name in self._names.items()}

    def weights(self, leaf: Leaf) -> Iterator[np.ndarray]:
        yield self._file.read(self._names[leaf.name])

    @functools.cached_property
    def _file(self) -> TensorFile:
        return TensorFile(self.params_folder)

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        leaves = {alias: leaf for leaf, names in self.aliases.items() for alias in names}
        return {leaves.get(name, name): name for name in self._file.tensors}


@attrs.frozen
class OrbaxState:
    """The state of a module as the user's own Flax code has saved it, alone or as one item of a larger tree."""

    params_folder: Path
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def read(cls, folder: Path, leaves: Sequence[Leaf]) -> "OrbaxState":
        stored = {name.removesuffix(".value"): array for name, array in framework("jax").read_orbax(folder).items()}
        first = next(leaf.name for leaf in leaves if leaf.trained)
        prefixes = [name.removesuffix(first) for name in stored if name == first or name.endswith(f".{first}")] or [""]
        # An optimizer's moments have the same names, further down.
        outermost = [own for own in prefixes if own.count(".") == min(other.count(".") for other in prefixes)]
        if len(outermost) > 1:
            raise CheckpointError(
                f"{folder} holds the module's weights several times, under {abridged(outermost)} Save the ones to "
                "start from on their own."
            )
        own = {
            name.removeprefix(outermost[0]): array for name, array in stored.items() if name.startswith(outermost[0])
        }
        return cls(folder, {name: array for name, array in own.items() if "rngs" not in name.split(".")})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    def weights(self, leaf: Leaf) -> Iterator[np.ndarray]:
        yield self.arrays[leaf.name]


def open_weights(path: Path, blueprint: Blueprint, aliases: Mapping[str, Sequence[str]]) -> StoredWeights:
    """Open a safetensors file or its folder, a checkpoint of ours, or an orbax checkpoint or its manager's folder."""
    if path.is_file():
        return StateDictFile(path.absolute(), aliases)
    newest = path / str(steps[-1]) if (steps := saved_steps(path)) else path
    if any((folder / MANIFEST).is_file() for folder in (newest, path.parent)):
        return Checkpoint(path)
    if len(files := list(path.glob("*.safetensors"))) == 1:
        return StateDictFile(files[0].absolute(), aliases)
    newest = max((own for own in path.iterdir() if own.name.isdecimal()), key=lambda own: int(own.name), default=path)
    trees = [file.parent for file in [*newest.glob(METADATA)] or sorted(newest.glob(f"*/{METADATA}"))]
    if len(trees) != 1 or blueprint.options.backend != "jax":
        choice = (
            f"one of {abridged(list(map(str, trees)))}" if len(trees) > 1 else "a safetensors file of its state_dict"
        )
        raise CheckpointError(
            f"{path} does not hold one set of weights that a module on {blueprint.options.backend} can read. Pass "
            f"--weight-loader.params-path with {choice}, a run of trainbook's, or for Flax an orbax checkpoint."
        )
    return OrbaxState.read(trees[0], blueprint.leaves)
