"""Snapshots: each entry's resolved values as a sorted text file, to be committed and reviewed."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from registry import lookup, project
from registry.code import with_code
from registry.flat import Flat
from registry.schema import ConfigError
from robots.files import read_text, write_bytes

SUFFIX = ".txt"
HEADER = "# Written by `trainbook snapshot`. Change the entry, not this file.\n"

_encode = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode


def tracked() -> tuple[dict[str, Flat], Path]:
    """The entries to snapshot, and the folder for their files: the user's if there is a project, or else ours."""
    found = project.find()
    names, folder = (lookup.user_names(), found.snapshots) if found else (lookup.names(), project.OWN_SNAPSHOTS)
    return {name: with_code(lookup.get(name)) for name in names}, folder


def render(flat: Flat) -> str:
    return HEADER + "".join(f"{path}: {_value_text(value)}\n" for path, value in flat.items())


def parse(text: str, source: str) -> Flat:
    """Read a snapshot of any release, as values alone: its fields need not exist any more."""
    flat = {}
    for match in re.finditer(r"^[^#\s].*(\n .*)*", _with_plain_newlines(text), re.MULTILINE):
        path, _, value = match[0].partition(": ")
        try:
            flat[path] = json.loads(value)
        except ValueError:
            line = match.string.count("\n", 0, match.start()) + 1
            raise ConfigError(
                f"{source}, line {line}, is not `path: JSON value`. Run `trainbook snapshot` there."
            ) from None
    return flat


def is_snapshot(text: str) -> bool:
    return _with_plain_newlines(text).startswith(HEADER)


def stale(entries: Mapping[str, Flat], folder: Path) -> dict[Path, tuple[str, str]]:
    """For each out-of-date snapshot file, the text that it has and the text that it should have.

    Empty text stands for no file.
    """
    wanted = {folder / f"{name}{SUFFIX}": render(flat) for name, flat in entries.items()}
    found = {
        file: _with_plain_newlines(file.read_bytes().decode(errors="replace")) for file in folder.glob(f"*{SUFFIX}")
    }
    files = wanted.keys() | {file for file, text in found.items() if is_snapshot(text)}
    texts = {file: (found.get(file, ""), wanted.get(file, "")) for file in sorted(files)}
    return {file: (old, new) for file, (old, new) in texts.items() if old != new}


def update(files: Mapping[Path, tuple[str, str]]) -> None:
    if foreign := [file for file, (old, _) in files.items() if old and HEADER not in old]:
        raise ConfigError(f"{foreign[0]} is not a snapshot, and has an entry's name. Move it away.")
    for file, (_, new) in files.items():
        if new:
            write_bytes(file, new.encode(), sync=False)
        else:
            file.unlink()


def unified_diff(files: Mapping[Path, tuple[str, str]]) -> Iterator[str]:
    for file, (old, new) in files.items():
        before, after = old.split("\n")[:-1], new.split("\n")[:-1]
        yield from difflib.unified_diff(before, after, str(file), f"{file} (now)", n=0, lineterm="")


def read(file: Path) -> Flat:
    return parse(read_text(file), str(file))


def _with_plain_newlines(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _value_text(value: Any, indent: str = "") -> str:
    """A value as JSON on one line. Only a robot has a line for each of its joints and cameras."""
    inner = indent + "  "
    if isinstance(value, dict) and value and not indent:
        items, brackets = [f"{_encode(key)}: {_value_text(value[key], inner)}" for key in sorted(value)], "{}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        items, brackets = list(map(_encode, value)), "[]"
    else:
        return _encode(value)
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(items) + brackets[1]
