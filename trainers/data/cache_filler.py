"""Fills the frame cache in the background, within its size cap."""

import contextlib
import functools
import logging
import os
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import filelock

from registry import places
from registry.schema import RobotConfig
from robots.datasets import Mixture
from robots.datasets.frame_cache import DRAFT, SUFFIX, FrameCache
from robots.errors import DamagedPictureError
from trainers.system import host
from trainers.system.workers import Workers

log = logging.getLogger(__name__)

_IN_USE_SECONDS = 24 * 3600  # files that a run has claimed this recently are not evicted for another


def cache_folder(config: RobotConfig) -> Path | None:
    folder = places.output(config.frame_cache_dir) if config.frame_cache_dir else host.cache_folder() / "frames"
    return folder.absolute() if config.frame_cache_gb else None


def frame_caches(config: RobotConfig, data: Mixture, size: int | None) -> list[FrameCache]:
    """A cache for each dataset, of pictures that are fitted into a square of that `size`, or else as recorded."""
    # The user's own transforms come before the resizing, and must see what a robot's request would hold.
    size = None if config.data.transforms else size
    return [FrameCache(dataset, cache_folder(config), size) for dataset in data.datasets]


class CacheFiller:
    """Fills the frame cache from one process.

    Runs that share a folder take turns, and find what the others have filled.

    Args:
        reserve_bytes: Disk space that is left free, for checkpoints.
    """

    def __init__(self, caches: Sequence[FrameCache], folder: Path, cap_bytes: int, reserve_bytes: int) -> None:
        self._caches, self._folder, self._cap, self._reserve = caches, folder, cap_bytes, reserve_bytes
        self._workers: Workers[int] | None = None
        self._closed, self._starting = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="frame cache", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def close(self) -> None:
        with self._starting:
            self._closed.set()
        if self._workers:
            self._workers.close()
        self._thread.join()

    def _run(self) -> None:
        try:
            wanted = {
                cache.file(*clip): (number, *clip)
                for number, cache in enumerate(self._caches)
                for clip in cache.clips()
            }
            self._folder.mkdir(parents=True, exist_ok=True)
            for file in wanted:
                with contextlib.suppress(OSError):
                    os.utime(file)
            while not self._closed.is_set():
                with contextlib.suppress(filelock.Timeout), filelock.FileLock(self._folder / ".lock", timeout=0.2):
                    return self._fill({file: clip for file, clip in wanted.items() if not file.exists()})
        except Exception as error:  # the cache only saves time
            if not self._closed.is_set():
                log.warning("The frame cache stops filling, and training goes on: %s", error)

    def _fill(self, missing: dict[Path, tuple[int, str, int]]) -> None:
        if not missing:
            return
        with self._starting:
            if self._closed.is_set():
                return
            self._workers = Workers(functools.partial(_fill_clip, self._caches), 1)
        for draft in self._folder.glob(f"*.{DRAFT}"):
            draft.unlink(missing_ok=True)
        present = {file: file.stat() for file in self._folder.glob(f"*{SUFFIX}")}
        used = sum(status.st_size for status in present.values())
        unused = [file for file, status in present.items() if status.st_mtime < time.time() - _IN_USE_SECONDS]
        unused.sort(key=lambda file: -present[file].st_mtime)

        for done, clip in enumerate(missing.values()):
            while True:
                room = min(self._cap - used, shutil.disk_usage(self._folder).free - self._reserve)
                if (needed := self._workers.submit(*clip, room).result()) <= room:
                    used += needed
                    break
                if not unused:
                    log.info(
                        "The frame cache in %s is full. %d clips are decoded each time.",
                        self._folder,
                        len(missing) - done,
                    )
                    return
                used -= present[oldest := unused.pop()].st_size
                oldest.unlink(missing_ok=True)
        log.info("The frame cache in %s holds every clip that decodes.", self._folder)


def _fill_clip(caches: Sequence[FrameCache], number: int, key: str, episode: int, room_bytes: int) -> int:
    os.setpriority(os.PRIO_PROCESS, 0, 19)  # batches come first
    try:
        return caches[number].fill(key, episode, room_bytes)
    except DamagedPictureError:  # its sound frames are decoded each time, and training names the others
        return 0
