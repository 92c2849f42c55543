"""Reads and writes safetensors files one tensor, or one part of a tensor, at a time."""

import functools
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from robots.files import is_lfs_pointer
from trainers.checkpoint.store import CheckpointError, DamagedError


@functools.cache
def _types() -> dict[str, np.dtype]:
    """Return the dtype for each of the format's codes."""
    import ml_dtypes  # can take seconds, which `show` and the data workers should not pay

    return {
        **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
        **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
        **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
        "BF16": np.dtype(ml_dtypes.bfloat16),
        "BOOL": np.dtype(np.bool),
        "C64": np.dtype(np.complex64),
        "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
        "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
        "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
        "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
        "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    }


class Stored(NamedTuple):
    """The shape and dtype of a tensor in a file."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """A safetensors file whose header has been checked. It holds no open file, so it can be sent to a worker.

    Attributes:
        tensors: The shape and dtype of each tensor, by name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                views = {name: file.get_slice(name) for name in file.offset_keys()}
        except (OSError, safetensors.SafetensorError) as error:
            fix = "Run `git lfs pull` in its repository" if path.is_file() and is_lfs_pointer(path) else "Copy it again"
            raise DamagedError(f"{path} is cut short, or is not a safetensors file: {error}. {fix}.") from error
        if packed := {view.get_dtype() for view in views.values()} - _types().keys():
            raise CheckpointError(
                f"{path} has tensors of type {min(packed)}, which cannot be read. Use weights of 8 bits or more."
            )
        self.tensors = {
            name: Stored(tuple(view.get_shape()), _types()[view.get_dtype()]) for name, view in views.items()
        }
        # The library has checked that the tensors follow each other without a gap, up to the end of the file.
        sizes = [stored.nbytes for stored in self.tensors.values()]
        starts = itertools.accumulate(sizes, initial=path.stat().st_size - sum(sizes))
        self._starts = dict(zip(self.tensors, starts, strict=False))

    def read(self, name: str, part: int = 0, parts: int = 1) -> np.ndarray:
        """Read a tensor, or one of `parts` equal parts of it along its first axis."""
        # NumPy reads the bytes, because the library cannot return FP8 to NumPy, and holds a slice in memory twice.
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
    """Write a new safetensors file from a stream of values. The library's writer needs them all in memory at once.

    Args:
        tensors: The shape and dtype of every tensor in the file.
        values: In any order, a tensor's name, the index of one of its equal parts, and that part. Whatever is left
            out is stored as zeros.
    """
    codes, starts, end = {dtype: code for code, dtype in _types().items()}, {}, 0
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
