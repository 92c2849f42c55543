"""Computes the SHA-256 of files and folders. A large file's digest is cached until the file changes."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from robots.files import write_bytes
from trainers.system import host
from trainers.system.threads import map_ahead

SUMS = "SHA256SUMS"
_WORTH_REMEMBERING = 2**24  # bytes
_unsaved: dict[Path, str] = {}


def of_file(file: Path) -> str:
    stat = file.stat()
    identity = repr((str(file.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    entry = host.cache_folder() / "sha256" / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if len(known := _unsaved.get(entry) or entry.read_text()) == 64:
            return known
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    if stat.st_size >= _WORTH_REMEMBERING:
        _unsaved[entry] = digest
    return digest


def of_files(files: Sequence[Path]) -> list[str]:
    return list(map_ahead(of_file, files))


def listing(folder: Path) -> dict[str, str]:
    """Return each file's digest by its relative path, leaving out `SHA256SUMS` and hidden names at the top level."""
    names = sorted(
        (Path(parent) / name).relative_to(folder).as_posix()
        for parent, _, files in os.walk(folder, followlinks=True)
        for name in files
    )
    names = [name for name in names if not name.startswith(".") and name != SUMS]
    return dict(zip(names, of_files([folder / name for name in names]), strict=True))


def of_folder(folder: Path) -> str:
    """Return a folder's digest, which is the SHA-256 of what `sha256sum` prints for its `listing`."""
    return hashlib.sha256(as_sums(listing(folder))).hexdigest()


def as_sums(digests: Mapping[str, str]) -> bytes:
    return os.fsencode("".join(f"{digest}  {name}\n" for name, digest in digests.items()))


def remember() -> None:
    """Save the digests that this process computed in the cache. This is a separate step so that dry runs skip it."""
    while _unsaved:
        entry, digest = _unsaved.popitem()
        with contextlib.suppress(OSError):
            write_bytes(entry, digest.encode(), sync=False)
