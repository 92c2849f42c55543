"""Lists and downloads the objects of a public bucket through Google's client, without credentials."""

import base64
import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import requests
from google.api_core.exceptions import ClientError, GoogleAPIError, RetryError
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client
from google.cloud.storage.retry import DEFAULT_RETRY

_TIMEOUT_SECONDS = (10, 60)  # to connect, and between bytes
_RETRY = DEFAULT_RETRY.with_timeout(20)


class StoredObject(NamedTuple):
    """One object in the listing of a bucket."""

    name: str
    size: int
    md5: str | None  # objects that were uploaded in parts have none
    crc32c: str | None = None


class Bucket:
    """A bucket at Google, or on the server that `STORAGE_EMULATOR_HOST` names. Its methods fail with `OSError`."""

    def __init__(self, name: str) -> None:
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")  # a request for tracing alone
        self._endpoint = (os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com").rstrip("/")
        # Left to find a project, credentials or a client certificate, the client would ask the cloud's metadata server.
        client = Client(
            project=None,
            credentials=AnonymousCredentials(),
            client_options={"api_endpoint": self._endpoint},
            _http=requests.Session(),
        )
        try:
            self._bucket = client.bucket(name)
        except ValueError as error:
            raise OSError(f"{name!r} is not a valid name for a bucket") from error

    def objects(self, name: str) -> list[StoredObject]:
        """Return the object of that name, or else all objects in the folder of that name."""
        options = {"timeout": _TIMEOUT_SECONDS, "retry": _RETRY}
        with self._as_os_errors():
            file = None
            with contextlib.suppress(ClientError):  # a bucket may serve a file without allowing a listing
                file = self._bucket.get_blob(name, **options)
            blobs = [file] if file else self._bucket.list_blobs(prefix=f"{name}/", **options)
            return [StoredObject(one.name, one.size, one.md5_hash, one.crc32c) for one in blobs if one.name[-1] != "/"]

    def download(self, item: StoredObject, target: Path, advance: Callable[[int], None]) -> None:
        """Complete the file `target`, telling `advance` of each change in size. A corrupt file gets one new start."""
        target.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(2):
            with self._as_os_errors():
                self._append(item, target, advance)
            # The client's own check covers only a download that began at the first byte.
            if (size := target.stat().st_size) == item.size and _has_checksum_of(item, target):
                return
            advance(-size)
            target.unlink()
        raise OSError(f"{item.name} arrived with a wrong checksum twice")

    def _append(self, item: StoredObject, target: Path, advance: Callable[[int], None]) -> None:
        blob = self._bucket.blob(item.name)
        blob._properties["mediaLink"] = blob.public_url  # a mirror need only serve files at /bucket/name

        class CountingFile(io.FileIO):
            def write(self, block: Any) -> int:
                advance(count := super().write(block))
                return count

        with io.BufferedWriter(CountingFile(target, "ab"), 2**20) as file:  # the client writes 8 KiB at a time
            while (start := file.tell()) < item.size:
                # The client's time for retries includes the transfer, so it is renewed for as long as bytes arrive.
                try:
                    blob.download_to_file(file, start=start, checksum=None, timeout=_TIMEOUT_SECONDS, retry=_RETRY)
                except RetryError:
                    if file.tell() == start:
                        raise
                if file.tell() == start:
                    raise OSError(f"{item.name} ended early")
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except GoogleAPIError as error:
            cause = error.cause if isinstance(error, RetryError) else error
            if (response := getattr(cause, "response", None)) is None:
                raise OSError(f"the connection to {self._endpoint} failed") from error
            raise OSError(f"{self._endpoint} answered {response.status_code} {response.reason}") from error


def _has_checksum_of(item: StoredObject, path: Path) -> bool:
    digest = hashlib.md5(usedforsecurity=False) if item.md5 else google_crc32c.Checksum()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return (item.md5 or item.crc32c) in (None, base64.b64encode(digest.digest()).decode())
