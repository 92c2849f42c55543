"""Reads text and JSON in the usual encodings, and writes files and folders that appear whole or not at all."""

import contextlib
import errno
import fcntl
import glob
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from robots.errors import UserError

log = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs"
_DRAFT_END = f"{'[0-9a-f]' * 8}.draft"


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def nearest_existing(path: Path) -> Path:
    """Return the absolute `path` if it exists, or else its closest parent that does."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def read_text(path: Path, limit: int = 2**30) -> str:
    """Read UTF-8 with or without a byte-order mark, or the UTF-16 that PowerShell writes, of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise UserError(
                f"{path} is over {limit >> 20:,} MiB, the limit for such a file. Check that it is the right one."
            )
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it again as UTF-8.") from error


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path, first_line=1)


def read_json_lines(path: Path) -> list[Any]:
    # Not splitlines(): that also splits at U+2028, which JSON strings may hold.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [_parse_json(line, path, first_line=number) for number, line in enumerate(lines, 1) if line.strip()]


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if is_lfs_pointer(path):
            raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its repository.") from error
        raise UserError(f"{path}, line {first_line + error.lineno - 1}, is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path} is nested too deeply, or has a number that is too long, to be read.") from error


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def write_bytes(path: Path, content: bytes, *, sync: bool = True) -> None:
    """Replace `path` in one step; with `sync`, only once its content is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill. It takes the name `path` only if the block succeeds.

    What a killed process has left of the same folder is removed first. The lock on a draft shows that it is in use.
    """
    draft = draft_of(path)
    for earlier in path.parent.glob(glob.escape(draft.name.removesuffix(".draft")[:-8]) + _DRAFT_END):
        with _locked(earlier) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(earlier, ignore_errors=True)
            else:
                log.warning("%s is an unfinished %s. Remove it, unless another process is writing it.", earlier, path)
    draft.mkdir(parents=True)
    try:
        with _locked(draft):
            yield draft
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Lock a folder for the block if that is possible, and yield whether it was. filelock would leave a file behind."""
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        except OSError:
            is_held = False
        yield is_held


def publish_folder(draft: Path, path: Path) -> None:
    """Rename a folder whose files are synced, so that it is whole under its name even after a loss of power."""
    for folder, _, _ in os.walk(draft):
        sync(Path(folder))
    draft.rename(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def remove_folder(path: Path) -> None:
    """Hide the folder in one step before deleting it, so that no part of it is ever seen under its name.

    NFS cannot delete a file that someone is reading. What is left stays hidden, until `remove_drafts` clears it.
    """
    hidden = path.rename(draft_of(path))
    shutil.rmtree(hidden, ignore_errors=True)
    if hidden.exists():
        log.warning("%s could not be deleted completely. What is left is in %s, until the next launch.", path, hidden)


def remove_drafts(folder: Path) -> None:
    """Remove what a killed process left unfinished in `folder`."""
    for draft in folder.glob(f".*.{_DRAFT_END}"):
        shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """Return a new hidden name beside `path`, under which it can be written before it is renamed."""
    # A name may have 255 bytes, and a character four.
    return path.with_name(f".{path.name[:59]}.{uuid.uuid4().hex[:8]}.draft")
