import errno
import fcntl
import threading

import pytest

from robots.errors import UserError
from trainers.runs.lock import NAME, RunLock


def test_the_lock_is_the_plain_flock_that_earlier_versions_take(tmp_path):
    with RunLock(tmp_path), (tmp_path / NAME).open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with (tmp_path / NAME).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert RunLock(tmp_path).seems_held
        with pytest.raises(UserError, match="Another process"), RunLock(tmp_path):
            pass


def test_a_listing_is_not_taken_for_a_trainer(tmp_path):
    with (tmp_path / NAME).open("w") as listing:
        fcntl.flock(listing, fcntl.LOCK_SH)
        assert not RunLock(tmp_path).seems_held
        threading.Timer(0.05, listing.close).start()
        with RunLock(tmp_path):
            assert RunLock(tmp_path).seems_held


def test_looking_at_a_folder_without_a_lock_writes_nothing(tmp_path):
    RunLock(tmp_path).check_free()
    assert not RunLock(tmp_path).seems_held
    assert not list(tmp_path.iterdir())


def test_without_kernel_locks_the_file_tells_whether_the_run_is_held(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with RunLock(tmp_path):
        assert RunLock(tmp_path).seems_held
    assert not RunLock(tmp_path).seems_held
