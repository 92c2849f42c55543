"""Frees disk space: plans which checkpoints may lose their optimizer state or go, and carries that out."""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import attrs

from robots.errors import UserError
from robots.files import remove_folder, write_json
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.manifest import checksum
from trainers.checkpoint.names import MANIFEST
from trainers.studies.listing import Summary, disk_bytes

_STATE = "train_state"


@attrs.frozen
class Item:
    """A checkpoint that is old enough, with the bytes that it would free. `kept` says why it must stay, if it must."""

    summary: Summary
    folder: Path
    bytes: int
    kept: str | None


def plan(
    chosen: Sequence[Summary], every: Sequence[Summary], seconds: float, *, whole: bool, unfinished: bool
) -> list[Item]:
    """The checkpoints of the `chosen` runs that are older than `seconds`.

    Args:
        every: All runs that are known. Those of release 0.1.0 have left no mark on their parents.
        whole: Whether whole checkpoints go, or only their optimizer state.
        unfinished: Whether the newest checkpoint of an unfinished run may go too.
    """
    launches = [launch for own in (*every, *chosen) for launch in own.run.launches]
    starts = [Path(path) for launch in launches if (path := (launch.get("weights") or {}).get("path"))]
    parents = {folder for path in starts for folder in (path.resolve(), *path.resolve().parents)}
    return [item for own in chosen for item in _items(own, parents, time.time() - seconds, whole, unfinished)]


def carry_out(item: Item, *, whole: bool) -> None:
    """Remove a checkpoint or its optimizer state. The run's lock keeps a resume out meanwhile."""
    with item.summary.run.locked():
        if whole:
            remove_folder(item.folder)
            return
        file, manifest = item.folder / MANIFEST, dict(Checkpoint(item.folder).manifest or {})
        saved, parts = file.stat(), {key: manifest[key] for key in ("files", "arrays")}
        for key, records in parts.items():
            manifest[key] = {name: own for name, own in records.items() if name.partition("/")[0] != _STATE}  # type: ignore[attr-defined]
        write_json(file, manifest | {"sha256": checksum(manifest)})  # first, so that a kill leaves a sound checkpoint
        os.utime(file, ns=(saved.st_atime_ns, saved.st_mtime_ns))
        remove_folder(item.folder / _STATE)


def _items(own: Summary, parents: Collection[Path], before: float, whole: bool, unfinished: bool) -> Iterator[Item]:
    steps, best = own.run.steps, None if own.error else own.run.best_checkpoint
    for step in steps:
        folder = own.run.path / str(step)
        target = folder if whole else folder / _STATE
        if (
            not target.exists()
            or (folder / MANIFEST if (folder / MANIFEST).exists() else folder).stat().st_mtime > before
        ):
            continue
        reasons = {
            "not trainbook's alone": bool(own.error) or not _is_ours(folder),
            "its run is live": own.state in ("running", "waiting"),
            "tagged": own.labels["tags"] or str(step) in own.labels["step_tags"],
            "the best": folder == best,
            "another run started from it": (own.run.marks / str(step)).exists() or folder.resolve() in parents,
            "its run can be resumed": step == steps[-1] and own.state not in ("finished", "pruned") and not unfinished,
        }
        yield Item(own, folder, disk_bytes(str(target)), next((text for text, holds in reasons.items() if holds), None))


def _is_ours(folder: Path) -> bool:
    """Whether the folder holds a sound checkpoint of trainbook's, and nothing besides."""
    try:
        (checkpoint := Checkpoint(folder)).check_files()
    except UserError:
        return False
    assert checkpoint.manifest is not None
    paths = [
        path for top in folder.iterdir() for path in (top, *([] if top.name in ("params", _STATE) else top.rglob("*")))
    ]
    names = {path.relative_to(folder).as_posix() for path in paths if not path.is_dir()}
    return names <= {MANIFEST, *checkpoint.manifest["files"]} and not any(map(Path.is_symlink, (folder, *paths)))
