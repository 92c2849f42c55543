import socket
import subprocess
import sys

import pytest

from tests.trainers.servers import Storage, serving
from trainers.system.assets import AssetError, bucket, resolve

CONTENT = bytes(range(256)) * 200


class Moody(Storage):
    """Gives the statuses in `server.refusals` first, and sends clients elsewhere for each file, as a proxy would."""

    def answer(self, path, query):
        return self.reply({}, self.server.refusals.pop(0)) if self.server.refusals else super().answer(path, query)

    def reply(self, body, *args, **kwargs):
        for item in body.get("items", [body]) if isinstance(body, dict) else ():
            item["mediaLink"] = f"{self.server.url}/elsewhere"
        super().reply(body, *args, **kwargs)


@pytest.fixture
def storage(monkeypatch):
    with serving(Moody) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"{server.url}/")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(bucket, "_RETRY", bucket._RETRY.with_delay(0.01, 0.01).with_timeout(1))
        server.files, server.refusals = {"bucket/folder/a b#%.bin": CONTENT, "bucket/folder/empty": b""}, []
        yield server


def fetch_folder():
    return {file.name: file.read_bytes() for file in resolve("gs://bucket/folder", fetch=True).iterdir()}


def test_only_the_named_server_is_asked_and_only_for_the_files(storage, monkeypatch):
    hosts, look_up = set(), socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        hosts.add(host)
        return look_up("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "missing.json")  # any search for credentials would fail on it
    assert fetch_folder() == {"a b#%.bin": CONTENT, "empty": b""}
    assert hosts == {"127.0.0.1"}
    paths = [path for path, _ in storage.requests]
    assert paths == ["/storage/v1/b/bucket/o/folder", "/storage/v1/b/bucket/o", "/bucket/folder/a b#%.bin"]


def test_a_busy_server_is_asked_again(storage):
    storage.refusals = [503, 404, 429]
    assert fetch_folder()["a b#%.bin"] == CONTENT


def test_a_download_goes_on_beyond_the_time_for_retries_while_bytes_arrive(storage, monkeypatch):
    monkeypatch.setattr(bucket, "_RETRY", bucket._RETRY.with_timeout(0))
    storage.cut_after = lambda start: 2**14
    assert fetch_folder()["a b#%.bin"] == CONTENT


def test_a_file_that_is_shorter_than_listed_is_an_error(storage):
    storage.corrupt = lambda data: data[:100]
    with pytest.raises(AssetError, match="ended early"):
        fetch_folder()


@pytest.mark.parametrize("status", [401, 403, 503])
def test_a_refusal_names_the_server_and_its_answer(storage, status):
    storage.refusals = [status] * 10_000
    with pytest.raises(AssetError, match=f"{storage.url} answered {status}"):
        fetch_folder()


def test_a_server_that_is_down_is_named(storage):
    storage.shutdown()
    storage.server_close()
    with pytest.raises(AssetError, match=f"the connection to {storage.url} failed"):
        fetch_folder()


def test_an_impossible_bucket_name_is_an_error(storage):
    with pytest.raises(AssetError, match="not a valid name"):
        resolve("gs://-bucket/folder", fetch=True)


def test_a_cached_file_is_found_without_importing_the_client(storage):
    fetch_folder()
    code = f"import sys; from {resolve.__module__} import resolve;"
    code += "resolve('gs://bucket/folder', fetch=True); print('google.cloud.storage' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
