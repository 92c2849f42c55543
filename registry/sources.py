"""Loads a config from any source: an entry's name, a file, a run or checkpoint, or `NAME@REVISION`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from registry import history, lookup, project, snapshot
from registry.flat import Flat, flatten, flatten_stored
from registry.schema import ConfigError, TrainConfig
from registry.serialization import from_dict
from robots.errors import did_you_mean
from robots.files import read_json

T = TypeVar("T")

_MAX_FILE_BYTES = 2**24


def load(source: str | Path) -> TrainConfig:
    """The config of an entry, a JSON file, or a run's or checkpoint's folder. An entry's name wins over a path."""
    return lookup.get(str(source)) if _names_an_entry(source) else _read(Path(source), from_dict)


def is_stored(source: str) -> bool:
    """Whether `source` is the config of a run or a checkpoint, which anybody may have written."""
    path = Path(source).expanduser()
    return not _names_an_entry(source) and (path.is_dir() or path.name == "config.json")


def load_flat(source: str) -> Flat:
    """The values of anything that `load` takes, of a snapshot file, or of `NAME@REVISION`."""
    name, at, revision = source.partition("@")
    if source.endswith(snapshot.SUFFIX) and Path(source).is_file():
        return snapshot.read(Path(source))
    if not at or "/" in name or source in lookup.names() or Path(source).exists():
        return flatten(lookup.get(source)) if _names_an_entry(source) else _read(Path(source), flatten_stored)
    found = project.find()
    folder = found.snapshots if found else project.OWN_SNAPSHOTS
    entries = history.entries_at(revision, folder)
    if name not in entries:
        raise ConfigError(
            f"{revision} has no snapshot of {name!r} in {folder}.{did_you_mean(name, entries)} Old revisions are read "
            f"from what `trainbook snapshot` wrote and was committed then."
        )
    return entries[name]


def _read(path: Path, build: Callable[[Any], T]) -> T:
    lookup.load_user_configs()  # the file may name their robots
    path = path.expanduser()
    if path.is_dir():
        path = (path.parent if path.name == "params" else path) / "config.json"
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
