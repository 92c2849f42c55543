"""Where a relative path leads when a command runs in a subfolder of the user's project.

A path that an entry states starts at the project's root, and one that the user types starts at the current folder.
Either is also looked for at the other place. Configs keep their paths as written, so no fingerprint depends on this.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from registry import lookup, project
from registry.schema import TrainConfig

CHECKPOINTS = str(attrs.fields(TrainConfig).checkpoint_base_dir.default)
BEST = "best"

_DEFAULTS = (CHECKPOINTS, attrs.fields(TrainConfig).assets_base_dir.default)


def located(source: str) -> str:
    """An input's path as this process can open it. A URL, a Hub id and a missing path stay as they are."""
    found = [path for path in candidates(source) if _exists(path)]
    if found and found[0].suffix == ".py":
        found[0] = project.as_frozen(found[0])
    return source if not found or found[0] == Path(source).expanduser() else str(found[0])


def output(folder: str, *inside: str) -> Path:
    """A path within a folder for outputs, such as a run's. One that exists only under the current folder is kept."""
    first, *others = (path.joinpath(*inside) for path in candidates(folder))
    is_kept = others and not others[0].is_absolute() and not _exists(first) and _exists(others[0])
    return others[0] if is_kept else first


def candidates(text: str) -> list[Path]:
    """The places that a path may mean, the likelier first."""
    path = Path(text).expanduser()
    if path.is_absolute() or "://" in text or (found := project.find()) is None or found.root == Path.cwd():
        return [path]
    is_stated = text in _DEFAULTS or any(text in _texts(entry) for entry in lookup.registered_by_user())
    return [found.root / path, path] if is_stated else [path, found.root / path]


def of_run(text: str, base: str = CHECKPOINTS) -> Path | None:
    """The existing folder that `text` names: a path, or `CONFIG/EXP_NAME` and what may follow it, as in `demo/a/20`.

    A last part `best` is kept if the folder before it is a run.
    """
    parts = Path(text).parts
    named = [folder / text for folder in candidates(base) if _exists(folder.joinpath(*parts[:2], "status.json"))]
    return next(
        (
            path
            for path in (*candidates(text), *(named if len(parts) > 1 else ()))
            if _exists(path) or (path.name == BEST and _exists(path.with_name("status.json")))
        ),
        None,
    )


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # a text that is too long for a path, or a folder that may not be entered
        return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple) or attrs.has(type(value)):
        for item in value if isinstance(value, tuple) else attrs.astuple(value, recurse=False):
            yield from _texts(item)
