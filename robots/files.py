"""Reads text and JSON in the usual encodings, and writes files and folders that appear whole or not at all."""

import contextlib
import errno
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


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def nearest_existing(path: Path) -> Path:
    """Return the absolute `path` if it exists, or else its closest parent that does."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def read_text(path: Path) -> str:
    """Read UTF-8 with or without a byte-order mark, or the UTF-16 that PowerShell writes."""
    try:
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
    """Yield a hidden folder to fill. It takes the name `path` only if the block succeeds."""
    draft = draft_of(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.draft"):
        shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """Return a new hidden name beside `path`, under which it can be written before it is renamed."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
