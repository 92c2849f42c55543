"""A user's repository: which files hold their entries, and where their snapshots go."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import attrs

from registry.schema import ConfigError
from robots.errors import did_you_mean
from robots.files import read_json, read_text

VARIABLE = "TRAINBOOK_CONFIGS"
OWN_SNAPSHOTS = Path(__file__).parent / "snapshots"

FROZEN = "TRAINBOOK_FROZEN"
"""The variable that gives a job the folder of its frozen code."""
FROZEN_RECORD = "frozen.json"

_KEYS = ("configs", "snapshots", "profiles")


@attrs.frozen
class Project:
    """The settings of a user's repository.

    `configs` are Python files and module names. Modules are also looked for in `root`. `profiles` are what
    jobs ask of a launcher, by name.
    """

    root: Path
    configs: tuple[Path | str, ...]
    snapshots: Path
    profiles: dict[str, Any] = attrs.field(factory=dict, hash=False)


def find() -> Project | None:
    """The project of the nearest `[tool.trainbook]` from the current folder upwards, and of `TRAINBOOK_CONFIGS`."""
    if record := frozen_record():
        root = Path(record["root"])
        return Project(
            root, tuple(Path(item) if "/" in item else item for item in record["configs"]), root / "snapshots"
        )
    here = Path.cwd()
    named = [_source(item.strip(), here) for item in re.split("[,:]", os.environ.get(VARIABLE, "")) if item.strip()]
    for folder in (here, *here.parents):
        if (table := _table(folder / "pyproject.toml")) is not None:
            listed = [_source(item, folder) for item in table.get("configs", ())]
            profiles = own if isinstance(own := table.get("profiles"), dict) else {}
            return Project(folder, (*listed, *named), folder / table.get("snapshots", "snapshots"), profiles)
    if not named:
        return None
    return Project(here, tuple(named), (named[0].parent if isinstance(named[0], Path) else here) / "snapshots")


def frozen_record() -> dict[str, Any]:
    """What was recorded with the frozen code that this process runs. Empty outside of a job."""
    return read_json(Path(folder, FROZEN_RECORD)) if (folder := os.environ.get(FROZEN)) else {}


def as_frozen(path: Path) -> Path:
    """A job's frozen copy of a file or folder. The path itself if there is none."""
    twin = twin_in(Path(folder), path.resolve()) if (folder := os.environ.get(FROZEN)) else path
    return twin if twin.exists() else path


def twin_in(folder: Path, path: Path) -> Path:
    return folder.joinpath("files", *path.parts[1:])


def _source(text: str, folder: Path) -> Path | str:
    return (folder / Path(text).expanduser()).resolve() if text.endswith(".py") or "/" in text else text


def _table(file: Path) -> dict | None:
    # Somebody else's pyproject.toml may be broken without that being our concern.
    if not file.is_file() or "trainbook" not in (text := read_text(file, limit=2**24)):
        return None
    try:
        table = tomllib.loads(text).get("tool", {}).get("trainbook")
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply to be read. Flatten it.") from None
    if table is None:
        return None
    if isinstance(table, dict) and (unknown := sorted(table.keys() - _KEYS)):
        raise ConfigError(f"{file}: [tool.trainbook] has no key {unknown[0]!r}.{did_you_mean(unknown[0], _KEYS)}")
    configs = table.get("configs", []) if isinstance(table, dict) else None
    if not isinstance(configs, list) or not all(
        isinstance(item, str) for item in (*configs, table.get("snapshots", ""))
    ):
        raise ConfigError(
            f'{file}: write [tool.trainbook] as configs = ["experiments.py"] and snapshots = "snapshots".'
        )
    return table
