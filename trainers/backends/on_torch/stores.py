"""The store of keys and values through which a team's Torch processes find each other."""

import datetime
import functools
import os
import socket
import tempfile
import time
from pathlib import Path

import filelock
import torch.distributed as dist
import xxhash

from robots.files import write_bytes
from trainers.core.sharding import Meeting, Team


@functools.cache  # Torch does not keep a store that is written in Python alive
def store_for(meeting: Meeting, team: Team) -> dist.Store:
    if meeting.file:  # a TCP store asks the name server about its peers, even on loopback
        file = Path(meeting.file)
        return dist.FileStore(meeting.file, team.size) if _has_locks(file.parent) else FolderStore(file)
    # Left to itself, it would listen on every interface.
    listener = socket.create_server((meeting.host, meeting.port)).detach() if team.rank == 0 else None
    return dist.TCPStore(meeting.host, meeting.port, team.size, is_master=team.rank == 0, master_listen_fd=listener)


class FolderStore(dist.Store):
    """A store with a file for each key. Unlike Torch's `FileStore`, it needs no file locks.

    It has what a process group needs to connect. The watchdog ends a wait that lasts too long.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def set(self, key: str, value: str | bytes) -> None:
        write_bytes(self._file(key), os.fsencode(value), sync=False)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def check(self, keys: list[str]) -> bool:
        return all(self._file(key).exists() for key in keys)

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        while not self.check(keys):
            time.sleep(0.01)

    def _file(self, key: str) -> Path:
        return self._folder / xxhash.xxh3_128_hexdigest(key.encode())


def _has_locks(folder: Path) -> bool:
    """Whether a file lock in the folder keeps a second taker out."""
    with tempfile.NamedTemporaryFile(dir=folder) as first, Path(first.name).open("r+b") as second:
        try:
            return [filelock.lock_descriptor(file.fileno(), blocking=False) for file in (first, second)] == [
                True,
                False,
            ]
        except OSError:
            return False
