"""The lock that keeps a second trainer out of a run's folder for as long as the first one lives.

On one host the kernel's file lock decides, because it ends with its process. Some shared file systems hide that lock
from other hosts, or keep it after its host has died. So the owner also writes its name into the lock file and touches
the file every few seconds. filelock's `SoftFileLease` has such a heartbeat too, but it cannot read the lock files of
existing runs, and it would take a run from an owner on this host that is only suspended.
"""

import contextlib
import fcntl
import json
import logging
import os
import platform
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import filelock

from robots.errors import UserError
from trainers.errors import LockLostError

log = logging.getLogger(__name__)

NAME = ".lock"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_BEAT_SECONDS = 2.0
_SILENT_BEATS = 10  # after which an owner on another host counts as dead
_SKEW_SECONDS = 300  # by which the clocks of two hosts may differ


class RunLock:
    """Holds a run's folder during a `with` block. Entering raises a `UserError` if another process holds it."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / NAME
        self._owner = {"host": platform.node(), "boot": _boot(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        self._released = threading.Event()

    def __enter__(self) -> "RunLock":
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = self._acquire()
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, json.dumps(self._owner).encode())
        os.fsync(self._descriptor)
        self._heart = threading.Thread(target=self._beat, name="lock", daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(OSError):
            if self._read() == self._owner:
                os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def check(self) -> None:
        """Raise if the lock was taken over while this process was suspended or cut off. Call it before writing."""
        if self._released.is_set() or self._read() not in (self._owner, {}):
            raise LockLostError(f"Another process{self._who()} has taken over {self._file.parent}, so this one ends.")

    def check_free(self) -> None:
        """Raise if a process on this host holds the lock. This neither waits nor writes."""
        if self._kernel_says_held() and not self._is_elsewhere():
            raise self._refusal()

    @property
    def seems_held(self) -> bool:
        """Whether a live process seems to hold the lock. This does not wait for a heartbeat, so it suits listings."""
        if not self._is_elsewhere() and (held := self._kernel_says_held()) is not None:
            return held
        return bool(self._read()) and time.time() - self._last_beat() < 3 * _SILENT_BEATS * _BEAT_SECONDS

    def local_process(self) -> int:
        """The id of the process that holds the lock, which must run on this host."""
        if self._is_elsewhere() or not self._kernel_says_held():
            raise UserError(f"{self._file.parent} is trained by a process{self._who()}. Send that one SIGTERM.")
        return self._read()["pid"]

    def _acquire(self) -> int:
        with contextlib.ExitStack() as on_refusal:
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
            on_refusal.callback(os.close, descriptor)
            taken = _take_kernel_lock(descriptor)
            if self._is_elsewhere() or (taken is None and self._read()):
                if self._is_beating():
                    raise self._refusal()
                if taken is False:  # the server still keeps the dead host's lock, on this file but not on a new one
                    self._file.unlink(missing_ok=True)
                    return self._acquire()
            elif taken is False:
                raise self._refusal()
            on_refusal.pop_all()
            return descriptor

    def _is_beating(self) -> bool:
        if time.time() - (last := self._last_beat()) > _SKEW_SECONDS:
            return False
        log.info("%s was locked by a process%s. Checking whether that still runs.", self._file.parent, self._who())
        for _ in range(4 * _SILENT_BEATS):
            time.sleep(_BEAT_SECONDS / 4)
            if self._last_beat() != last:
                return bool(self._read())
        return False

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                if self._read() == self._owner:
                    os.utime(self._descriptor)

    def _last_beat(self) -> float:
        with self._file.open() as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime

    def _kernel_says_held(self) -> bool | None:
        """Whether a process has the kernel's lock on the file. None if the kernel cannot tell."""
        try:
            with self._file.open() as file:
                # filelock has no shared lock, and with an exclusive one two listings would take each other for a run.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return True if isinstance(error, BlockingIOError) else None
        return False

    def _is_elsewhere(self) -> bool:
        return bool(owner := self._read()) and any(owner.get(key) != self._owner[key] for key in ("host", "boot"))

    def _read(self) -> dict[str, Any]:
        try:
            owner = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
        return owner if isinstance(owner, dict) else {}

    def _who(self) -> str:
        return f" ({owner.get('pid')} on {owner.get('host')})" if (owner := self._read()) else ""

    def _refusal(self) -> UserError:
        return UserError(
            f"Another process{self._who()} is training in {self._file.parent}. Stop it, or give this run another name."
        )


def _take_kernel_lock(descriptor: int) -> bool | None:
    """Return whether the lock was taken, or None if the file system has no locks."""
    with contextlib.suppress(OSError):
        for _ in range(10):  # a listing holds it for a moment
            if filelock.lock_descriptor(descriptor, blocking=False):
                return True
            time.sleep(0.05)
        return False
    return None


def _boot() -> str:
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
