"""Finds public `gs://` files and folders in openpi's cache, and downloads those that are missing."""

import logging
import os
import shutil
from pathlib import Path

from filelock import FileLock

from trainers.system.assets.sources import AssetError, is_offline, not_here
from trainers.system.threads import map_ahead

log = logging.getLogger(__name__)


def resolve(url: str, *, fetch: bool) -> Path | None:
    """Return the place of `url` in the cache. If it is not there, download it if `fetch`, and else return None."""
    bucket, _, name = url.removeprefix("gs://").partition("/")
    if not _stays_inside(f"{bucket}/{name}"):
        raise AssetError(f"{url} is not of the form gs://bucket/path.")
    destination = Path(os.environ.get("OPENPI_DATA_HOME") or "~/.cache/openpi").expanduser() / bucket / name
    if destination.exists():
        return destination
    if is_offline():
        raise not_here(url, destination)
    if not fetch:
        return None
    try:
        _download(bucket, name, destination)
    except OSError as error:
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
    with FileLock(destination.with_suffix(".lock")):
        if destination.exists():
            return
        targets = {item: partial / item.name.removeprefix(name).lstrip("/") for item in objects}
        total = sum(item.size for item in objects)
        missing = total - sum(target.stat().st_size for target in targets.values() if target.exists())
        if missing > (free := shutil.disk_usage(destination.parent).free):
            raise OSError(f"it needs {missing / 1e9:.1f} GB and {free / 1e9:.1f} are free (OPENPI_DATA_HOME moves it)")

        log.info("Downloading gs://%s/%s (%.1f MB) to %s.", bucket_name, name, total / 1e6, destination)
        with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
            task = bar.add_task(destination.name, total=total, completed=total - missing)

            def download(item: StoredObject) -> None:
                bucket.download(item, targets[item], lambda count: bar.advance(task, count))

            list(map_ahead(download, objects))
        partial.rename(destination)


def _stays_inside(path: str) -> bool:
    return all(part not in ("", ".", "..") for part in path.split("/"))
