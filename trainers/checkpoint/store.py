"""Trees of arrays in orbax's layouts, through tensorstore alone.

We write the plain one: a zarr folder for each leaf, uncompressed, with a chunk for each layer. We also read orbax's
default, OCDBT, in which openpi saves.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np
import xxhash

from robots.errors import UserError
from robots.files import read_json, write_json
from trainers.checkpoint.storage import error_number, patiently
from trainers.core.leaves import Leaf
from trainers.system.threads import map_ahead

if TYPE_CHECKING:
    import tensorstore

METADATA = "_METADATA"
_MAX_CHUNK_ELEMENTS = 2**26  # 256 MiB of float32: a layer's largest weight


class CheckpointError(UserError):
    """A checkpoint is missing, damaged, or not of the model that asks for it."""


class DamagedError(CheckpointError):
    """A checkpoint is not as it was saved."""


@attrs.frozen
class Entry:
    """An array to write: its place in the tree, its leaf, and a function that gives the slice of a layer."""

    path: str
    leaf: Leaf
    read: Callable[[int | None], np.ndarray]


class Written(NamedTuple):
    """The record of one slice that has been written to disk."""

    tree: str
    path: str
    layer: int | None
    shape: tuple[int, ...]
    dtype: str
    checksum: str


Records = dict[str, dict[str, Any]]
"""The shape, the type and the slices' checksums of each array, by path."""


def write_tree(folder: Path, entries: Sequence[Entry]) -> Records:
    """Write the arrays, a few slices at a time."""

    def write(task: tuple[Entry, int | None]) -> Written:
        entry, layer = task
        return write_slice(folder, entry.path, entry.leaf, layer, entry.read(layer))

    tasks = [(entry, layer) for entry in entries for layer in entry.leaf.layers]
    return close_tree(folder, map_ahead(write, tasks))


def write_slice(folder: Path, path: str, leaf: Leaf, layer: int | None, piece: np.ndarray) -> Written:
    """Write and sync one slice. Any thread or process may write any of them.

    Slices share only their array's description, which all write alike. So no file locks are taken, which many shared
    file systems lack, or hold only within a node.
    """
    spec = _spec(folder, path.split("/"), ocdbt=False, zarr3=False)
    spec |= {"store_data_equal_to_fill_value": True, "metadata": {"compressor": None, "chunks": _chunks(leaf)}}
    spec["context"] = {"file_io_locking": {"mode": "none"}}
    try:
        array = _tensorstore().open(spec, create=True, open=True, dtype=piece.dtype, shape=leaf.shape).result()
        array[... if layer is None else layer].write(piece, can_reference_source_data_indefinitely=True).result()
    except ValueError as error:  # tensorstore's name for any failure, a full disk too
        number = error_number(error)
        raise OSError(f"Cannot write {path}: {os.strerror(number) if number else _cause(error)}") from error
    return Written(folder.name, path, layer, leaf.shape, piece.dtype.name, checksum(piece))


def close_tree(folder: Path, slices: Iterable[Written]) -> Records:
    """Describe the tree to orbax, once all of its slices are written."""
    records: Records = {}
    for piece in sorted(slices, key=lambda piece: (piece.path, piece.layer or 0)):
        record = records.setdefault(piece.path, {"shape": list(piece.shape), "dtype": piece.dtype, "xxh3": []})
        record["xxh3"].append(piece.checksum)
    write_json(folder / METADATA, _metadata(list(records)))
    return records


def checksum(piece: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)


class Tree:
    """The arrays of one folder, by paths such as `params/PaliGemma/img/head/kernel`.

    Args:
        records: Slices are checked against them as they are read.
    """

    def __init__(self, folder: Path, records: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.folder = folder.resolve()
        self._records = records or {}
        try:
            metadata = patiently(lambda: read_json(folder / METADATA), folder)
            paths = [[str(key["key"]) for key in item["key_metadata"]] for item in metadata["tree_metadata"].values()]
        except (UserError, AttributeError, KeyError, TypeError) as error:
            raise DamagedError(f"{folder / METADATA} does not describe an orbax tree. Copy it again.") from error
        # openpi's trainer ends every path in "value". SigLIP also has a module of that name.
        end = -1 if all(path[-1] == "value" for path in paths) else None
        self._keys = {"/".join(path[:end]): path for path in paths}
        if lost := sorted(self._records.keys() ^ self._keys.keys()) if records else []:
            raise self._damaged(lost[0], f"{METADATA} and the manifest disagree about it")
        self._zarr3 = bool(metadata.get("use_zarr3"))
        self._ocdbt = (folder / "manifest.ocdbt").exists() or bool(metadata.get("use_ocdbt"))
        # Otherwise a lost chunk file reads as zeros. Older orbax leaves out chunks that really are all zeros.
        self._every_chunk_is_stored = bool(metadata.get("store_array_data_equal_to_fill_value"))
        self._context = _tensorstore().Context()

    @property
    def paths(self) -> list[str]:
        return list(self._keys)

    def shape(self, path: str) -> tuple[int, ...]:
        return tuple(self._open(path).shape)

    def dtype(self, path: str) -> np.dtype:
        return self._open(path).dtype.numpy_dtype

    def read(self, path: str) -> np.ndarray:
        """The whole array, in its stored type."""
        whole = self._result(path, self._open(path).read)
        if path in self._records:
            for index, piece in enumerate(whole if len(self._records[path]["xxh3"]) > 1 else [whole]):
                self._verify(path, index, piece)
        return whole

    def slices(self, path: str, leaf: Leaf) -> Iterator[np.ndarray]:
        return self._slices(path, leaf.num_layers)

    def verify(self, path: str) -> None:
        """Read a recorded array through, a few slices at a time."""
        count = len(self._records[path]["xxh3"])
        for _ in self._slices(path, count if count > 1 else None):
            pass

    def _slices(self, path: str, num_layers: int | None) -> Iterator[np.ndarray]:
        array = self._open(path)
        if num_layers is None:
            return iter([self.read(path)])
        if (array.chunk_layout.read_chunk.shape or [None])[0] != 1:  # chunks span layers: decompress each once
            return iter(self.read(path))

        def read_layer(layer: int) -> np.ndarray:
            piece = self._result(path, lambda: array[layer].read())
            self._verify(path, layer, piece)
            return piece

        return map_ahead(read_layer, range(num_layers))

    def _open(self, path: str) -> "tensorstore.TensorStore":
        spec = _spec(self.folder, self._keys[path], ocdbt=self._ocdbt, zarr3=self._zarr3)
        spec["fill_missing_data_reads"] = not self._every_chunk_is_stored
        array = self._result(path, lambda: _tensorstore().open(spec, read=True, context=self._context))
        if (saved := self._records.get(path)) and [list(array.shape), array.dtype.name] != [
            saved["shape"],
            saved["dtype"],
        ]:
            raise self._damaged(path, "its shape or type is not the one that was saved")
        return array

    def _verify(self, path: str, index: int, piece: np.ndarray) -> None:
        if path in self._records and checksum(piece) != self._records[path]["xxh3"][index]:
            raise self._damaged(path, "its checksum is not the one that was saved")

    def _result(self, path: str, request: Callable[[], Any]) -> Any:
        """Wait for one of tensorstore's reads."""
        try:
            return patiently(lambda: request().result(), self.folder)
        except ValueError as error:
            raise self._damaged(path, _cause(error)) from error

    def _damaged(self, path: str, cause: str) -> DamagedError:
        return DamagedError(f"{path} in {self.folder} is damaged: {cause}. Copy or download the whole folder again.")


def _tensorstore() -> Any:
    """Import tensorstore on first use. That takes a second, which a refused run and a listing should not wait for."""
    import tensorstore

    return tensorstore


def _spec(folder: Path, keys: Sequence[str], *, ocdbt: bool, zarr3: bool) -> dict[str, Any]:
    files = {"driver": "file", "path": f"{folder}/"}
    store = {"driver": "ocdbt", "base": files} if ocdbt else files
    return {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store, "path": ".".join(keys)}


def _chunks(leaf: Leaf) -> list[int]:
    """The chunk shape of a leaf: one slice, cut along its first axis only if it is very large.

    It depends on nothing but the shape.
    """
    if not math.prod(leaf.shape) or not leaf.shape:  # empty, or a scalar
        return [max(1, length) for length in leaf.shape]
    rows, *rest = leaf.slice_shape
    rows = math.ceil(rows / math.ceil(math.prod(leaf.slice_shape) / _MAX_CHUNK_ELEMENTS))
    return [rows, *rest] if leaf.num_layers is None else [1, rows, *rest]


def _metadata(paths: Sequence[str]) -> dict[str, Any]:
    tree = {
        str(tuple(path.split("/"))): {
            "key_metadata": [{"key": key, "key_type": 2} for key in path.split("/")],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for path in paths
    }
    return {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}


def _cause(error: ValueError) -> str:
    """tensorstore's message without the specs and source locations that follow it."""
    return str(error).partition(" [tensorstore_spec")[0].partition(" [source locations")[0]
