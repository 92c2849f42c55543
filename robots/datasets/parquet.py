"""Reads parquet files, with errors that name the file and the fix."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from robots.errors import DataError
from robots.files import is_lfs_pointer

if TYPE_CHECKING:  # pyarrow is slow to import, and commands such as `show` need only this package's classes
    import pyarrow as pa
    import pyarrow.parquet as pq


def unreadable(path: Path, cause: object) -> DataError:
    """The error for a file of a dataset that could not be read."""
    if not path.is_file():
        return DataError(f"{path} is missing. Copy or download the dataset again.")
    if is_lfs_pointer(path):
        return DataError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    return DataError(f"{path} cannot be read: {cause}. Copy or download it again.")


@contextlib.contextmanager
def opened(path: Path) -> Iterator["pq.ParquetFile"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise unreadable(path, str(error).rstrip(".")) from error


def columns(path: Path) -> list[str]:
    with opened(path) as file:
        return file.schema_arrow.names


def read(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> "pa.Table":
    with opened(path) as file:
        present = file.schema_arrow.names
        if missing := [name for name in required if name not in present]:
            raise DataError(
                f"{path} has no column {missing[0]!r}, only {', '.join(present)}. Export the dataset again."
            )
        return file.read([name for name in dict.fromkeys((*required, *optional)) if name in present], use_threads=False)


def flattened(values: "pa.Array") -> "pa.Array":
    """The numbers in a column of scalars or of lists, in order."""
    import pyarrow as pa

    while pa.types.is_nested(values.type):
        values = values.flatten()
    return values


def matrix(table: "pa.Table", name: str, width: int, path: Path) -> np.ndarray:
    """A column of scalars or lists as [rows, width]: float64 if it is stored so, otherwise float32."""
    values = flattened(table[name].combine_chunks())
    if len(values) != len(table) * width:
        raise DataError(
            f"{path} has {len(values) / len(table):g} values a row in {name!r}, where the dataset's first row "
            f"has {width}. Use other columns, or leave out its episodes."
        )
    array = values.to_numpy(zero_copy_only=False).reshape(len(table), width)
    return array if array.dtype == np.float64 else array.astype(np.float32)
