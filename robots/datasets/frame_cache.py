"""Decoded pictures at the model's size, kept on disk and memory-mapped.

There is a file for each episode and camera. It is named after its source, so an edited recording never finds stale
pictures, and it appears only when it is whole, so readers need no lock. Until then they decode, to the same pixels.
"""

import contextlib
import hashlib
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robots.datasets.episodes import Episodes
from robots.transforms.images import resize_with_pad

SUFFIX = ".frames.npy"
DRAFT = "filling.draft"
_MAPPED_FILES = 128


class FrameCache:
    """Gives a dataset's pictures: from the cache on disk where they are there, and otherwise decoded.

    Args:
        folder: None caches nothing.
        size: The side of the square that pictures are fitted into. None keeps them as they were recorded.
    """

    def __init__(self, dataset: Episodes, folder: Path | None, size: int | None) -> None:
        can_cache = folder and all(dataset.clip_identity(camera, 0) for camera in dataset.cameras.values())
        self._dataset, self._folder, self._size = dataset, folder if can_cache else None, size
        self._files: dict[tuple[str, int], Path] = {}
        self._mapped: OrderedDict[tuple[str, int], np.ndarray] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self._dataset, self._folder, self._size)

    def picture(self, key: str, row: int) -> np.ndarray:
        episode = int(self._dataset.episode_of(row))
        frames = self._frames(key, episode) if self._folder else None
        return self._decode(key, row) if frames is None else frames[row - self._dataset.episode_bounds[episode]]

    def clips(self) -> Iterator[tuple[str, int]]:
        """Each camera and episode position that is to be cached."""
        episodes = range(len(self._dataset.indices) if self._folder else 0)
        return ((key, episode) for episode in episodes for key in dict.fromkeys(self._dataset.cameras.values()))

    def file(self, key: str, episode: int) -> Path:
        assert self._folder is not None
        if (key, episode) not in self._files:
            identity = (*(self._dataset.clip_identity(key, episode) or ()), self._size)
            self._files[key, episode] = (
                self._folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}{SUFFIX}"
            )
        return self._files[key, episode]

    def fill(self, key: str, episode: int, room_bytes: int) -> int:
        """Decode the episode in order and store it, if it fits into `room_bytes`. Returns the bytes that it needs.

        Only one process at a time may fill a folder.
        """
        rows = range(*self._dataset.episode_bounds[episode : episode + 2])
        first = self._decode(key, rows[0])
        if (needed := len(rows) * first.nbytes + 128) > room_bytes:
            return needed
        destination = self.file(key, episode)
        draft = destination.with_name(f"{os.getpid()}.{DRAFT}")
        try:
            with draft.open("wb") as file:  # written, not mapped: a full disk is then an error and not a crash
                header = {"descr": "|u1", "fortran_order": False, "shape": (len(rows), *first.shape)}
                np.lib.format.write_array_header_1_0(file, header)
                file.write(first.tobytes())
                for row in rows[1:]:
                    file.write(self._decode(key, row).reshape(first.shape).tobytes())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)
        return needed

    def _decode(self, key: str, row: int) -> np.ndarray:
        picture = self._dataset.picture(key, row)
        return picture if self._size is None else resize_with_pad(picture, self._size, self._size)

    def _frames(self, key: str, episode: int) -> np.ndarray | None:
        if (frames := self._mapped.pop((key, episode), None)) is None:
            try:
                frames = np.asarray(np.load(self.file(key, episode), mmap_mode="r"))
            except OSError:  # not filled yet
                return None
            except (EOFError, ValueError):  # cut short since; the next run fills it again
                with contextlib.suppress(OSError):
                    self.file(key, episode).unlink()
                return None
        self._mapped[key, episode] = frames
        if len(self._mapped) > _MAPPED_FILES:
            self._mapped.popitem(last=False)
        return frames
