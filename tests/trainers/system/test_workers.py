"""Worker processes that fail."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from trainers.system import host
from trainers.system.workers import WorkerError, Workers


def test_a_worker_that_dies_or_raises_is_an_error():
    workers = Workers(os.kill, 1)
    with pytest.raises(WorkerError, match="TypeError"):
        workers.submit("not", "numbers").result()
    with pytest.raises(WorkerError, match="status -9"):
        workers.submit(workers._workers[0].process.pid, signal.SIGKILL).result()
    workers.close()


@pytest.mark.parametrize(("kills", "said"), [(4, "ended with status -9"), (5, "lack of memory: .* has 2.0 GiB")])
def test_a_worker_that_was_killed_for_memory_is_reported_as_that(monkeypatch, kills, said):
    Path("cgroup").write_text("0::/")
    Path("memory.max").write_text(str(2**31))
    Path("memory.events").write_text("oom 9\noom_kill 4\n")
    monkeypatch.setattr(host, "OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(host, "CGROUP_ROOT", Path())
    with contextlib.closing(Workers(lambda: os.kill(os.getpid(), signal.SIGKILL), 1)) as workers:
        Path("memory.events").write_text(f"oom 9\noom_kill {kills}\n")
        with pytest.raises(WorkerError, match=said):
            workers.submit().result()
