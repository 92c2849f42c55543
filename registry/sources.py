"""Loads a config from any source: an entry's name, a file, a run or checkpoint, or `NAME@REVISION`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from registry import history, lookup, places, project, snapshot
from registry.code import with_code
from registry.flat import CODE, Flat, flatten_stored
from registry.schema import ConfigError, TrainConfig
from registry.serialization import from_dict, unknown_kinds
from robots.errors import UserError, did_you_mean
from robots.files import read_json

T = TypeVar("T")

_MAX_FILE_BYTES = 2**24


def load(source: str | Path) -> TrainConfig:
    """The config of an entry, a JSON file, or a run's or checkpoint's folder. An entry's name wins over a path."""
    return lookup.get(str(source)) if _names_an_entry(source) else _read(_file_of(source), from_dict)


def is_stored(source: str) -> bool:
    """Whether `source` is the config of a run or a checkpoint, which anybody may have written."""
    return not _names_an_entry(source) and _file_of(source).name == "config.json"


def load_flat(source: str) -> Flat:
    """The values of anything that `load` takes, of a snapshot file, or of `NAME@REVISION`.

    They come with the digests of the user's code: as a run or a snapshot has recorded them, or else as they are now.
    """
    name, at, revision = source.partition("@")
    if source.endswith(snapshot.SUFFIX) and Path(source).is_file():
        return snapshot.read(Path(source))
    if not at or "/" in name or source in lookup.names() or Path(source).exists():
        if _names_an_entry(source):
            return with_code(lookup.get(source))
        file = _file_of(source)
        if any(file.with_name(name).is_file() for name in ("manifest.json", "status.json")):
            return _read(file, flatten_stored) | recorded_code(file.parent)
        return _read(file, lambda own: with_code(from_dict(own)) if _is_known(own) else flatten_stored(own))
    found = project.find()
    folder = found.snapshots if found else project.OWN_SNAPSHOTS
    entries = history.entries_at(revision, folder)
    if name not in entries:
        raise ConfigError(
            f"{revision} has no snapshot of {name!r} in {folder}.{did_you_mean(name, entries)} Old revisions are read "
            f"from what `trainbook snapshot` wrote and was committed then."
        )
    return entries[name]


def recorded_code(folder: Path) -> dict[str, str]:
    """The digests of the user's code that a checkpoint or a run's last launch has recorded. Empty if it has none."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, UserError):
        is_checkpoint = (folder / "manifest.json").is_file()
        record = (
            read_json(folder / "manifest.json")
            if is_checkpoint
            else read_json(folder / "provenance.json")["launches"][-1]
        )
        return {path: found for path, found in record["code"].items() if path.startswith(CODE)}
    return {}


def _is_known(fields: Any) -> bool:
    return isinstance(fields, dict) and not unknown_kinds(fields)


def _file_of(source: str | Path) -> Path:
    path = places.of_run(str(source)) or Path(source).expanduser()
    if path.name == "params" or (path.name == places.BEST and not path.exists()):
        path = path.parent
    return path / "config.json" if path.is_dir() else path


def _read(path: Path, build: Callable[[Any], T]) -> T:
    lookup.load_user_configs()  # the file may name their robots
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, so it is not a config.")
    fields = read_json(path)
    try:
        return build(fields)
    except ConfigError as error:
        raise ConfigError(*(f"{path}: {problem}" for problem in error.problems)) from None


def _names_an_entry(source: str | Path) -> bool:
    return isinstance(source, str) and (source in lookup.names() or not _is_path(source))


def _is_path(text: str) -> bool:
    return "/" in text or text.endswith(".json") or (len(text) < 256 and Path(text).exists())
