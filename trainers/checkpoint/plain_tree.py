"""Safetensors as transformers saves them, in one file or in shards, seen as a tree with their own names."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robots.errors import abridged
from robots.files import read_json
from trainers.checkpoint.store import CheckpointError
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf

INDEX = "model.safetensors.index.json"


class PlainTree:
    """Reads a folder of safetensors as `StoredArrays`. `files` maps each tensor's name to the file that holds it.

    Args:
        prefix: Is left out of each name.
        ignored: Tensors with this in their name are constants. Older transformers stored RoPE's frequencies.
    """

    def __init__(self, folder: Path, prefix: str = "", ignored: str = "inv_freq") -> None:
        if (folder / INDEX).is_file():
            index = read_json(folder / INDEX)
            if not (isinstance(index, dict) and isinstance(places := index.get("weight_map"), dict)):
                raise CheckpointError(f"{folder / INDEX} has no weight_map. Copy it again.")
            names = sorted({Path(str(name)).name for name in places.values()})
            if missing := [name for name in names if not (folder / name).is_file()]:
                raise CheckpointError(
                    f"{folder} lacks shards that its index lists: {abridged(missing)}. Download them."
                )
        else:
            names = [file.name for file in folder.glob("model*.safetensors")]
        opened = [TensorFile(folder.absolute() / name) for name in names]
        self.files = {name: file for file in opened for name in file.tensors if ignored not in name}
        self._names = {f"params/{name.removeprefix(prefix)}": name for name in self.files}

    @property
    def paths(self) -> list[str]:
        return list(self._names)

    def shape(self, path: str) -> tuple[int, ...]:
        return self.files[name := self._names[path]].tensors[name].shape

    def dtype(self, path: str) -> np.dtype:
        return self.files[name := self._names[path]].tensors[name].dtype

    def read(self, path: str) -> np.ndarray:
        return self.files[name := self._names[path]].read(name)

    def slices(self, path: str, leaf: Leaf) -> Iterator[np.ndarray]:
        yield self.read(path)
