"""Pictures that are stored in parquet columns."""

import io
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from robots.datasets import parquet
from robots.errors import DamagedPictureError

if TYPE_CHECKING:
    import pyarrow as pa

_CACHE_BYTES = 256 * 2**20


class EmbeddedPictures:
    """Reads pictures from parquet columns. Parquet is read by row group, so recent groups are kept, still encoded."""

    def __init__(self) -> None:
        self._group_starts: dict[str, np.ndarray] = {}
        self._groups: OrderedDict[tuple[str, str, int], pa.ChunkedArray] = OrderedDict()
        self._held_bytes = 0

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def picture(self, root: Path, file: str, key: str, row: int) -> np.ndarray:
        image = self.image(root, file, key, row)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    def image(self, root: Path, file: str, key: str, row: int) -> Image.Image:
        """The decoded picture, with the channels and the depth that it is stored in."""
        if file not in self._group_starts:
            with parquet.opened(root / file) as opened:
                sizes = [opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups)]
            self._group_starts[file] = np.cumsum([0, *sizes])
        starts = self._group_starts[file]
        group = int(starts.searchsorted(row, side="right")) - 1
        try:
            cell = self._group(root, file, key, group)[row - starts[group]].as_py()
            if isinstance(cell, dict):
                cell = cell["bytes"] or (root / cell["path"]).read_bytes()
            (image := Image.open(io.BytesIO(cell))).load()
            return image
        except (KeyError, OSError, SyntaxError, TypeError) as error:
            cause = parquet.unreadable(root / file, f"row {row} holds no picture for {key!r} ({error})")
            raise DamagedPictureError(*cause.problems) from error

    def _group(self, root: Path, file: str, key: str, group: int) -> "pa.ChunkedArray":
        if (column := self._groups.pop((file, key, group), None)) is None:
            with parquet.opened(root / file) as opened:
                column = opened.read_row_group(group, [key], use_threads=False)[key]
            self._held_bytes += column.nbytes
            while self._held_bytes > _CACHE_BYTES and self._groups:
                self._held_bytes -= self._groups.popitem(last=False)[1].nbytes
        self._groups[file, key, group] = column
        return column
