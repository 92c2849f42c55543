"""safetensors files, a tensor or a part of one at a time.

The library maps a whole file to read it, and wants every tensor in memory to write one.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from robots.files import is_lfs_pointer
from trainers.checkpoint.store import DamagedError

_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I64": np.int64}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """`tensors` has each one's shape and type, by name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
                    raise ValueError("it has no header")
                header = {name: item for name, item in json.loads(file.read(length)).items() if name != "__metadata__"}
            self.tensors = {
                name: Stored(tuple(item["shape"]), np.dtype(_TYPES[item["dtype"]])) for name, item in header.items()
            }
            self._starts = {name: 8 + length + item["data_offsets"][0] for name, item in header.items()}
            if any(self._starts[name] + stored.nbytes > path.stat().st_size for name, stored in self.tensors.items()):
                raise ValueError("it is cut short")
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            fix = "Run `git lfs pull` in its repository" if path.is_file() and is_lfs_pointer(path) else "Copy it again"
            raise DamagedError(f"{path} is not a whole safetensors file of plain numbers: {error}. {fix}.") from error

    def read(self, name: str, part: int = 0, parts: int = 1) -> np.ndarray:
        """One of so many equal parts along the first axis."""
        shape, dtype = self.tensors[name]
        size = math.prod(shape) // parts
        values = np.fromfile(
            self.path, np.uint8, size * dtype.itemsize, offset=self._starts[name] + part * size * dtype.itemsize
        )
        return values.view(dtype).reshape(shape if parts == 1 else (shape[0] // parts, *shape[1:]))


def write_tensors(
    path: Path,
    tensors: Mapping[str, Stored],
    values: Iterable[tuple[str, int, np.ndarray]],
    metadata: Mapping[str, str],
) -> None:
    """`values` are a tensor's name, which of its equal parts this is, and that part. What they leave out is zeros."""
    codes, starts, end = {np.dtype(kind): code for code, kind in _TYPES.items()}, {}, 0
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    for name, stored in sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):  # for alignment
        starts[name], end = end, end + stored.nbytes
        header[name] = {"dtype": codes[stored.dtype], "shape": stored.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        base = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(base + end)
        for name, part, array in values:
            assert array.dtype == tensors[name].dtype
            file.seek(base + starts[name] + part * array.nbytes)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            del array  # before the next is read: the largest takes 2 GB
        file.flush()
        os.fsync(file.fileno())
