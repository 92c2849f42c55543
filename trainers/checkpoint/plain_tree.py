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
    """Reads a folder of safetensors as `StoredArrays`. `files` maps each tensor's name to the file that holds it."""

    def __init__(self, folder: Path) -> None:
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
        # Older versions of transformers also stored RoPE's frequencies.
        self.files = {name: file for file in opened for name in file.tensors if "inv_freq" not in name}

    @property
    def paths(self) -> list[str]:
        return [f"params/{name}" for name in self.files]

    def shape(self, path: str) -> tuple[int, ...]:
        return self.files[name := path.removeprefix("params/")].tensors[name].shape

    def dtype(self, path: str) -> np.dtype:
        return self.files[name := path.removeprefix("params/")].tensors[name].dtype

    def read(self, path: str) -> np.ndarray:
        return self.files[name := path.removeprefix("params/")].read(name)

    def slices(self, path: str, leaf: Leaf) -> Iterator[np.ndarray]:
        yield self.read(path)
