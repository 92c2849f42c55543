"""Signals, locks, hangs and dying workers, with real processes."""

import contextlib
import errno
import fcntl
import json
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import trainers
from tests.helpers import have_ended, outcome, read_until, start, train, wait_until
from trainers.runs import lock

RUN = trainers.Run("checkpoints/pi05_libero.tiny/x")
FOR_EVER = "--num-train-steps=100000"
ELSEWHERE = json.dumps({"host": "node-7", "boot": "b", "pid": 1, "token": "t"})

HANGING_TRANSFORM = """
import signal, time
from pathlib import Path
from robots import transforms

@transforms.register("hang")
class Hang(transforms.Transform):
    def forward(self, sample):
        if Path("hang").exists():
            if Path("deaf").exists():  # as native code is
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
            Path("hanging").touch()
            time.sleep(600)
        return sample
"""


@contextlib.contextmanager
def running(*flags, **options):
    with start(FOR_EVER, *flags, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def hanging(*flags):
    Path("mine.py").write_text(HANGING_TRANSFORM)
    with running("--data.transforms=hang", *flags, env=os.environ | {"TRAINBOOK_CONFIGS": "mine.py"}) as process:
        read_until(process, "step 2:")
        Path("hang").touch()
        wait_until(Path("hanging").exists)
        yield process


@pytest.mark.slow
def test_each_signal_saves_and_leaves_no_mark_on_the_result():
    flags = ("--log-interval=3", "--data.val-fraction=0.2", "--eval-interval=7", "--algorithm.val-samples=12")
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT):
        with running(*flags, "--resume-or-start", "--num-workers=1") as process:
            read_until(process, "grad_norm")
            workers = psutil.Process(process.pid).children()
            time.sleep(0.03)
            for target in (process, *workers):  # as a scheduler does
                target.send_signal(number)
            _, error = process.communicate(timeout=60)
        assert (process.returncode, RUN.state) == (128 + number, "stopped")
        assert f"after saving step {RUN.steps[-1]}. Pass --resume" in error
        assert len(workers) == 1
        assert have_ended(workers)

    total = f"--num-train-steps={RUN.steps[-1] + 4}"
    assert train(*flags, total, "--resume") == train(*flags, total, "--run-dir=unbroken") == 0
    assert outcome(RUN) == outcome(trainers.Run("unbroken"))


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_step():
    with hanging() as process:
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.3)
        assert (process.wait(timeout=30), RUN.state, RUN.steps) == (130, "stopped", [])


@pytest.mark.slow
def test_a_live_run_keeps_others_out_and_a_killed_one_nobody(capsys):
    with running("--num-workers=2", "--save-interval=2") as process:
        read_until(process, "Saved")
        workers = psutil.Process(process.pid).children()
        for flag in ("--resume", "--overwrite"):
            assert train(flag) == 2
            assert f"Another process ({process.pid} on " in capsys.readouterr().err
        assert RUN.state == "running"
    assert len(workers) == 2
    assert have_ended(workers)
    assert RUN.state == "killed"
    assert train("--resume", f"--num-train-steps={RUN.steps[-1] + 1}") == 0


@pytest.mark.parametrize("kernel_lock", ["unseen", "left behind", "unsupported"])
@pytest.mark.slow
def test_an_owner_on_another_host_holds_the_run_for_as_long_as_it_beats(kernel_lock, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def beat():
        while not dead.wait(0.01):
            file.touch()

    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.1)
    assert train() == 0
    (file := RUN.path / ".lock").write_text(ELSEWHERE)
    with file.open() as held:
        if kernel_lock == "left behind":
            fcntl.flock(held, fcntl.LOCK_EX)
        elif kernel_lock == "unsupported":
            monkeypatch.setattr(fcntl, "flock", unsupported)
        dead = threading.Event()
        threading.Thread(target=beat, daemon=True).start()
        status = train("--overwrite")
        dead.set()
        assert (status, RUN.steps) == (2, [2])
        assert "(1 on node-7) is training" in capsys.readouterr().err
        assert train("--resume", "--num-train-steps=3") == 0


@pytest.mark.slow
def test_an_owner_that_was_taken_for_dead_ends_without_writing():
    with running() as process:
        read_until(process, "step 2:")
        (RUN.path / ".lock").write_text(ELSEWHERE)
        _, error = process.communicate(timeout=60)
    assert (process.returncode, RUN.status["state"], RUN.steps) == (1, "running", [])
    assert "has taken over" in error
    assert (RUN.path / ".lock").read_text() == ELSEWHERE


@pytest.mark.parametrize("deaf", [False, True])
@pytest.mark.slow
def test_a_hang_is_named_with_its_stack_and_fails_the_run(deaf):
    if deaf:
        Path("deaf").touch()
    with hanging("--stall-seconds=6") as process:
        shown, error = process.communicate(timeout=90)
    assert (process.returncode, RUN.state) == (1, "failed")
    assert "No progress for 3 s while waiting for the data of step" in shown
    assert "No progress for 6 s while waiting for the data of step" in RUN.status["reason"]
    assert "time.sleep(600)" in error
    assert "time.sleep(600)" in (RUN.path / "train.log").read_text()


@pytest.mark.slow
def test_a_dead_worker_fails_the_run_after_saving_it():
    with running("--num-workers=1") as process:
        read_until(process, "step 2:")
        psutil.Process(process.pid).children()[0].kill()
        _, error = process.communicate(timeout=60)
    assert (process.returncode, RUN.state, RUN.steps) == (1, "failed", [RUN.latest["step"]])
    assert "ended with status -9" in error
    assert "Traceback" not in error
