"""Public `gs://` files and folders over HTTPS, into openpi's cache, so that neither tool downloads them twice."""

import base64
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import requests
from filelock import FileLock
from rich.progress import DownloadColumn, TransferSpeedColumn

from trainers.system.assets.sources import AssetError, is_offline, not_here
from trainers.system.console import progress_bar
from trainers.system.threads import map_ahead

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = (10, 60)  # to connect, and between bytes
_ATTEMPTS = 4  # in a row without a new byte


class _Object(NamedTuple):
    name: str
    size: int
    md5: str | None  # objects that were uploaded in parts have none


def resolve(url: str, *, fetch: bool) -> Path | None:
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
    except OSError as error:  # those of requests too
        raise AssetError(
            f"Cannot download {url} to {destination}: {_cause(error)}. Run the command again to continue, copy it "
            f"there yourself, or give a local path or Hub id."
        ) from error
    return destination


def _download(bucket: str, name: str, destination: Path) -> None:
    objects = _objects(bucket, name)
    # The names of the lock and of the unfinished copy are openpi's, so that the two tools wait for each other.
    partial = destination.with_suffix(".partial")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(destination.with_suffix(".lock")):
        if destination.exists():
            return
        targets = {item: partial / item.name.removeprefix(name).lstrip("/") for item in objects}
        total = sum(item.size for item in objects)
        missing = total - sum(map(_size, targets.values()))
        if missing > (free := shutil.disk_usage(destination.parent).free):
            raise OSError(f"it needs {missing / 1e9:.1f} GB and {free / 1e9:.1f} are free (OPENPI_DATA_HOME moves it)")

        log.info("Downloading gs://%s/%s (%.1f MB) to %s.", bucket, name, total / 1e6, destination)
        with progress_bar(DownloadColumn(), TransferSpeedColumn()) as bar:
            task = bar.add_task(destination.name, total=total, completed=total - missing)

            def download(item: _Object) -> None:
                _download_object(bucket, item, targets[item], lambda count: bar.advance(task, count))

            list(map_ahead(download, objects))
        partial.rename(destination)


def _objects(bucket: str, name: str) -> list[_Object]:
    """The object of that name, or else those in that folder."""
    url = f"{_endpoint()}/storage/v1/b/{quote(bucket)}/o"
    # Asked for by name first: a bucket may serve a file without allowing a listing.
    response = requests.get(f"{url}/{quote(name, safe='')}", timeout=_TIMEOUT_SECONDS)
    items = (
        [response.json()] if response.ok else [item for item in _listing(url, f"{name}/") if item["name"][-1] != "/"]
    )
    if not items:
        raise OSError("the bucket has nothing under that name")
    for item in items:
        if not _stays_inside(item["name"]) or not f"{item['name']}/".startswith(f"{name}/"):
            raise OSError(f"the server lists {item['name']!r}, which lies outside it")
    return [_Object(item["name"], int(item["size"]), item.get("md5Hash")) for item in items]


def _listing(url: str, prefix: str) -> Iterator[dict[str, Any]]:
    query = {"prefix": prefix}
    while True:
        response = requests.get(url, params=query, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
        page = response.json()
        yield from page.get("items", ())
        if "nextPageToken" not in page:
            return
        query["pageToken"] = page["nextPageToken"]


def _download_object(bucket: str, item: _Object, target: Path, advance: Callable[[int], None]) -> None:
    """Continue from what is there. If the result is corrupt, start once more from nothing."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):
        target.touch()
        failures = 0
        while (before := _size(target)) < item.size:
            try:
                _append(f"{_endpoint()}/{quote(bucket)}/{quote(item.name)}", target, advance)
                if _size(target) < item.size:
                    raise requests.ConnectionError("the file ended early")
            except requests.RequestException:
                failures = 0 if _size(target) > before else failures + 1
                if failures == _ATTEMPTS:
                    raise
                time.sleep(0.25 * failures**2)
        if _size(target) == item.size and item.md5 in (None, _md5(target)):
            return
        advance(-_size(target))
        target.unlink()
    raise OSError(f"{item.name} arrived with a wrong checksum twice")


def _append(url: str, target: Path, advance: Callable[[int], None]) -> None:
    headers = {"Range": f"bytes={_size(target)}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        if response.status_code != 206:  # a server without ranges sends it all
            advance(-_size(target))
            target.write_bytes(b"")
        with target.open("ab") as file:
            for block in response.iter_content(2**16):
                advance(file.write(block))
            file.flush()
            os.fsync(file.fileno())


def _endpoint() -> str:
    """Google's own clients take another server from the same variable."""
    return (os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com").rstrip("/")


def _stays_inside(path: str) -> bool:
    return all(part not in ("", ".", "..") for part in path.split("/"))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return base64.b64encode(hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).digest()).decode()


def _cause(error: OSError) -> str:
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return f"the connection to {_endpoint()} failed"
    return error.strerror or str(error)
