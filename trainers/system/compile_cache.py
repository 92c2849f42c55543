"""Manages the folder in which a backend keeps the code that it has compiled for a GPU, between launches.

The compilers trust their caches, and a damaged file can crash them. So each file's checksum is recorded, and a folder
that fails its check is not used: that costs the time to compile again, and no more.
"""

import atexit
import contextlib
import fcntl
import json
import logging
import re
import shutil
import tempfile
from pathlib import Path

import xxhash

from robots.files import write_json
from trainers.system import host

log = logging.getLogger(__name__)

_MOST_BYTES = 2 * 10**9  # every launch reads all of it
_CHECKSUMS = "checksums.json"
_PASSING = re.compile(r"(^|/)(\.|tmp\.)|\.lock$")  # drafts and locks, which come and go


class CompileCache:
    """A cache folder that launches share. Each holds a shared lock, and only one that is alone removes files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            is_usable = self._claim()
        except OSError as error:
            log.warning(
                "Compiled code cannot be kept in %s: %s. Set XDG_CACHE_HOME to move it.", folder, error.strerror
            )
            is_usable = False
        if not is_usable:
            self.folder = Path(tempfile.mkdtemp(prefix="trainbook-compiled-"))
            atexit.register(shutil.rmtree, self.folder, ignore_errors=True)

    def seal(self) -> None:
        """Record the checksum of each file, so that later launches trust it."""
        with contextlib.suppress(OSError):
            write_json(self.folder / _CHECKSUMS, self._checksums())

    def _claim(self) -> bool:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock = self.folder.with_name(f"{self.folder.name}.lock").open("a+")
        is_alone = False  # filelock cannot turn an exclusive lock into a shared one, so this uses flock itself
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_alone = True
        try:
            if is_alone:
                self._repair()
        finally:  # the others wait for this
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.folder.mkdir(exist_ok=True)
        return is_alone or self._whole_files() is not None

    def _repair(self) -> None:
        whole = self._whole_files()
        if whole and sum(file.stat().st_size for file in whole) <= _MOST_BYTES:
            for file in self._files() - whole:  # from a launch that died before it sealed them
                file.unlink()
        elif self.folder.exists():
            shutil.rmtree(self.folder)

    def _whole_files(self) -> set[Path] | None:
        """Return the files whose checksums were recorded, or None if any of them has changed or gone."""
        with contextlib.suppress(ValueError, AttributeError):
            record = self.folder / _CHECKSUMS
            sealed = json.loads(record.read_bytes()) if record.exists() else {}
            if sealed.items() <= self._checksums().items():
                return {self.folder / name for name in sealed}
        log.warning("The compiled code in %s is damaged, so this launch compiles again.", self.folder)
        return None

    def _checksums(self) -> dict[str, str]:
        checksums = {}
        for file in self._files():
            name = str(file.relative_to(self.folder))
            if not _PASSING.search(name):
                with contextlib.suppress(FileNotFoundError):
                    checksums[name] = xxhash.xxh3_64_hexdigest(file.read_bytes())
        return checksums

    def _files(self) -> set[Path]:
        return {path for path in self.folder.rglob("*") if path.is_file()} - {self.folder / _CHECKSUMS}


_opened: dict[str, CompileCache] = {}


def folder_for(name: str) -> Path:
    """Return the checked cache folder of that name, or a temporary one if that cannot be used."""
    if name not in _opened:
        _opened[name] = CompileCache(host.cache_folder() / "compiled" / name)
        atexit.register(_opened[name].seal)
    return _opened[name].folder


def seal() -> None:
    """Record the checksums of all open caches. Call it after compiling, because a killed process skips it at exit."""
    for cache in _opened.values():
        cache.seal()
