"""Finds public `gs://` files and folders in openpi's cache, and downloads those that are missing."""

import logging
import os
import shutil
from pathlib import Path

from filelock import FileLock

from trainers.system.assets.sources import AssetError, is_offline, not_here
from trainers.system.threads import map_ahead

log = logging.getLogger(__name__)

_HAS_ONLY_PARTS = ".parts.lock"


def resolve(url: str, *, fetch: bool) -> Path | None:
    """Return the place of `url` in the cache. If it is not there, download it if `fetch`, and else return None."""
    bucket, _, name = url.removeprefix("gs://").partition("/")
    if not _stays_inside(f"{bucket}/{name}"):
        raise AssetError(f"{url} is not of the form gs://bucket/path.")
    destination = Path(os.environ.get("OPENPI_DATA_HOME") or "~/.cache/openpi").expanduser() / bucket / name
    if destination.exists() and (is_offline() or not fetch or not _has_only_parts(destination)):
        return destination
    if is_offline():
        raise not_here(url, destination)
    if not fetch:
        return None
    try:
        _download(bucket, name, destination)
    except OSError as error:
        if destination.exists():
            log.warning(
                "%s may hold only a part of %s, and the rest cannot be downloaded: %s.", destination, url, error
            )
            return destination
        raise AssetError(
            f"Cannot download {url} to {destination}: {error.strerror or error}. Run the command again to continue, "
            f"copy it there yourself, or give a local path or Hub id."
        ) from error
    return destination


def _download(bucket_name: str, name: str, destination: Path) -> None:
    # Google's client and rich are slow to import.
    from rich.progress import DownloadColumn, TransferSpeedColumn

    from trainers.system.assets.bucket import Bucket, StoredObject
    from trainers.system.console import progress_bar

    bucket = Bucket(bucket_name)
    if not (objects := bucket.objects(name)):
        raise OSError("the bucket has nothing under that name")
    for item in objects:
        if not _stays_inside(item.name) or not f"{item.name}/".startswith(f"{name}/"):
            raise OSError(f"the server lists {item.name!r}, which lies outside it")
    # The names of the lock and of the unfinished copy are openpi's, so that the two tools wait for each other.
    partial = destination.with_suffix(".partial")
    destination.parent.mkdir(parents=True, exist_ok=True)
    (destination.parent / _HAS_ONLY_PARTS).touch()
    with FileLock(destination.with_suffix(".lock")):
        inside = {item: item.name.removeprefix(name).lstrip("/") for item in objects}
        targets = {item: partial / path for item, path in inside.items() if not (destination / path).exists()}
        total = sum(item.size for item in targets)
        missing = total - sum(target.stat().st_size for target in targets.values() if target.exists())
        if missing > (free := shutil.disk_usage(destination.parent).free):
            raise OSError(f"it needs {missing / 1e9:.1f} GB and {free / 1e9:.1f} are free (OPENPI_DATA_HOME moves it)")

        log.info("Downloading gs://%s/%s (%.1f MB) to %s.", bucket_name, name, total / 1e6, destination)
        with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
            task = bar.add_task(destination.name, total=total, completed=total - missing)

            def download(item: StoredObject) -> None:
                bucket.download(item, targets[item], lambda count: bar.advance(task, count))

            list(map_ahead(download, targets))
        _move_in(partial, destination)
        for lock in set(destination.rglob("*.lock")) - {destination / path for path in inside.values()}:
            lock.unlink(missing_ok=True)


def _has_only_parts(folder: Path) -> bool:
    """Whether the folder came to be as the parent of a download. openpi's own downloads leave a lock file there too."""
    return any(folder.rglob("*.lock"))


def _move_in(source: Path, destination: Path) -> None:
    """Move what `destination` lacks into it, each file or folder in one step."""
    if not destination.exists():
        source.rename(destination)
    elif source.is_dir():
        for child in source.iterdir():
            _move_in(child, destination / child.name)
        shutil.rmtree(source)


def _stays_inside(path: str) -> bool:
    return all(part not in ("", ".", "..") for part in path.split("/"))
