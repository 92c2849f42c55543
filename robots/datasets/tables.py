"""What a dataset's data files really hold. A file that cannot be read is passed over here, and named by the audit."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from robots.datasets import parquet
from robots.errors import DataError


def episode_lengths(root: Path, files: Iterable[str]) -> dict[int, dict[str, int]]:
    """For each `episode_index` in the files, how many rows of it each file has."""
    lengths: dict[int, dict[str, int]] = defaultdict(dict)
    for file in sorted(files):
        with contextlib.suppress(DataError):
            owners = parquet.matrix(parquet.read(root / file, ["episode_index"]), "episode_index", 1, root / file)
            for index, count in zip(*np.unique(owners[np.isfinite(owners)], return_counts=True), strict=True):
                lengths[int(index)][file] = int(count)
    return lengths


def numeric_columns(files: Iterable[Path]) -> dict[str, int]:
    """The columns that hold numbers, with the width that each has in the first row of the first readable file."""
    import pyarrow as pa

    def holds_numbers(kind: pa.DataType) -> bool:
        if pa.types.is_nested(kind):
            return hasattr(kind, "value_type") and holds_numbers(kind.value_type)
        return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)

    for path in dict.fromkeys(files):
        with contextlib.suppress(DataError, StopIteration), parquet.opened(path) as file:
            names = [field.name for field in file.schema_arrow if holds_numbers(field.type)]
            first = next(file.iter_batches(1, columns=names, use_threads=False))
            return {name: len(parquet.flattened(first[name])) for name in names}
    return {}
