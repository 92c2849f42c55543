"""A frozen copy of a user's code, which a job runs in place of the files as they are by the time it starts.

The copy mirrors the project's folders. Python files are copied, and everything else is a link to the original.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from registry import project
from registry.schema import ConfigError
from robots.files import new_folder, write_json

_MAX_BYTES = 2**28


def freeze(store: Path, extra: Sequence[Path], notes: Mapping[str, Any]) -> dict[str, str]:
    """Copy the project's code into a folder of `store`, and return the variables under which a process uses the copy.

    Args:
        extra: Further Python files to freeze, such as a reward's.
        notes: JSON values that the job gets back from `project.frozen_record`.
    """
    found = project.find()
    root, configs = (found.root, found.configs) if found else (Path.cwd(), ())
    if not (found or extra):
        return {}
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    own = [Path(file) for file in loaded if isinstance(file, str) and "-packages/" not in file]
    files = [*(own for own in configs if isinstance(own, Path)), *extra]
    tops = {*([root] if found else []), *(file.parent for file in files if not (found and file.is_relative_to(root)))}
    needed = {folder for file in (*own, *files) for folder in file.parents}
    entries = dict(sorted(entry for top in tops for entry in _entries(top, needed, store)))
    if sum(path.stat().st_size for path, is_code in entries.items() if is_code) > _MAX_BYTES:
        raise ConfigError(f"{root} has over {_MAX_BYTES >> 20} MiB of Python files. Move the others' code out of it.")

    contents = {path: path.read_bytes() for path, is_code in entries.items() if is_code}
    record = {"root": str(root), "configs": [*map(str, configs)], **notes}
    digest = hashlib.sha256(json.dumps([record, [*map(str, entries)]]).encode() + b"\0".join(contents.values()))
    if not (folder := store / digest.hexdigest()[:16]).exists():
        with new_folder(folder) as draft:
            for path in entries:
                project.twin_in(draft, path).parent.mkdir(parents=True, exist_ok=True)
            for path in entries:
                if path in contents:
                    project.twin_in(draft, path).write_bytes(contents[path])
                elif not (twin := project.twin_in(draft, path)).exists():
                    twin.symlink_to(path)
            write_json(draft / project.FROZEN_RECORD, record)
    return {project.FROZEN: str(folder)}


def _entries(folder: Path, needed: set[Path], store: Path) -> Iterator[tuple[Path, bool]]:
    """Each entry to mirror, and whether it is code. Folders of data are not entered."""
    for path in folder.iterdir():
        if path.is_dir() and path.name.startswith((".", "__pycache__")):
            continue
        is_open = path.is_dir() and os.access(path, os.R_OK | os.X_OK)
        if is_open and (path in needed or (not path.is_symlink() and any(path.glob("*.py")))):
            yield from _entries(path, needed, store)
        elif not store.is_relative_to(path):  # such a link would lead in a circle
            yield path, path.suffix == ".py" and path.is_file()
