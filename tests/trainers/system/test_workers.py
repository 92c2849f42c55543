"""Worker processes that fail."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers import have_ended, wait_until
from trainers.system import host
from trainers.system.workers import OverdueError, WorkerError, Workers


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


def test_the_time_limit_outlasts_alarms_spares_the_set_up_and_ends_all_that_a_call_started():
    def unruly(hangs):
        if hangs:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)
            apart = subprocess.Popen(["sleep", "60"], start_new_session=True)
            subprocess.run(f"sleep 60 & echo $! {apart.pid} > pids", shell=True, check=True)  # leaves an orphan
            time.sleep(60)
        return sys.stdin.read()

    pool = Workers(unruly, 1, seconds=1, set_up=lambda: time.sleep(1.1))
    with contextlib.closing(pool):
        assert pool.submit(False).result() == ""
        overdue = pool.submit(True)
        started = processes_in("pids")
        with pytest.raises(OverdueError, match=r"over 1 s"):
            overdue.result()
        assert len(started) == 2
        assert have_ended(started)


def test_a_call_that_hangs_does_not_outlive_a_trainer_that_is_killed():
    script = """if True:
        import os
        from trainers.system.workers import Workers
        Workers(os.system, 1, seconds=60).submit("echo $$ $PPID > pids; exec sleep 60").result()
    """
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        started = processes_in("pids")
        trainer.kill()
    assert have_ended(started)


def processes_in(file):
    wait_until(lambda: Path(file).exists() and Path(file).read_text().endswith("\n"))
    return [psutil.Process(int(pid)) for pid in Path(file).read_text().split()]
