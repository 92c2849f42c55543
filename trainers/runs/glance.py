"""Reads what a listing needs of a run's metrics, in a time that does not grow with their number."""

import bisect
import contextlib
import json
import mmap
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainers.checkpoint.names import json_object

_FIRST_ROWS = 2  # the untrained model's validation, and the first training row: between them they have the usual names


class Glance:
    """The rows of a `metrics.jsonl`, found by position. A last row that a crash left partly written is passed over."""

    def __init__(self, content: mmap.mmap | bytes) -> None:
        self._content, self._end = content, content.rfind(b"\n") + 1

    @classmethod
    @contextlib.contextmanager
    def at(cls, file: Path) -> Iterator["Glance"]:
        if not (file.is_file() and os.path.getsize(file)):  # noqa: PTH202
            yield cls(b"")
            return
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield cls(content)

    def latest(self, also: Collection[str] = ()) -> dict[str, Any]:
        """The last value of each metric in the first rows, in the last row, and among `also`."""
        names, start = dict[str, Any](), 0
        for _ in range(_FIRST_ROWS):
            names |= self._row(start)
            start = self._content.find(b"\n", start) + 1
        found = self._row(self._end - 1)
        for name in (own for own in (*names, *also) if own not in found):
            if (place := self._content.rfind(json.dumps(name).encode() + b":", 0, self._end)) >= 0:
                found = self._row(place) | found
        return found

    def row_of(self, step: int) -> dict[str, Any] | None:
        place = bisect.bisect_left(range(self._end), step, key=lambda place: self._row(place).get("step", -1))
        return row if (row := self._row(place)).get("step") == step else None

    def _row(self, place: int) -> dict[str, Any]:
        """The row that holds the byte at `place`."""
        if not 0 <= place < self._end:
            return {}
        start = self._content.rfind(b"\n", 0, place) + 1
        return json_object(self._content[start : self._content.find(b"\n", place)])
