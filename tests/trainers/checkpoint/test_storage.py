"""Storage that fails for a while, or that has no file locks."""

import errno
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainers
from tests.helpers import command, outcome, train, train_args
from trainers.checkpoint import storage

RUN = trainers.Run("checkpoints/pi05_libero.tiny/x")
FLAGS = ("--save-interval=1", "--keep-last=2")
UNREADABLE = {  # A link that gives EIO when it is read, or ELOOP when it is opened.
    "manifest.json": "/proc/self/mem",
    "train_state/_METADATA": "/proc/self/mem",
    "train_state/adam_nu.PaliGemma.llm.layers.mlp.linear/.zarray": ".zarray",
    "train_state/adam_nu.PaliGemma.llm.layers.mlp.linear/1.0.0": "1.0.0",
}
WITHOUT_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
int flock(int file, int operation) { errno = ENOSYS; return -1; }
int fcntl64(int file, int request, void *argument) {
    if (request == F_SETLK || request == F_SETLKW || request == F_OFD_SETLK || request == F_OFD_SETLKW)
        return flock(file, 0);
    return ((int (*)(int, int, void *)) dlsym(RTLD_NEXT, "fcntl64"))(file, request, argument);
}
int fcntl(int file, int request, void *argument) { return fcntl64(file, request, argument); }
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), UNREADABLE.items())
def test_a_read_error_is_no_damage(monkeypatch, capsys, name, target):
    assert train(*FLAGS) == 0
    file, pauses = RUN.path / "2" / name, []
    kept = file.rename("kept")
    file.symlink_to(target)
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=pauses.append))
    assert train(*FLAGS, "--resume", "--num-train-steps=3") == 1
    assert "a fault of the storage" in capsys.readouterr().err
    assert (len(pauses), RUN.steps, RUN.state) == (3, [1, 2], "finished")

    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=lambda _: kept.replace(file)))
    assert train(*FLAGS, "--resume", "--num-train-steps=3") == 0
    assert f"Resuming from {RUN.path.absolute() / '2'}" in (RUN.path / "train.log").read_text()


def test_a_checkpoint_that_cannot_be_deleted_does_not_end_the_run(monkeypatch):
    def busy(name, **options):
        if str(name).endswith("manifest.json"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        unlink(name, **options)

    unlink = os.unlink
    with monkeypatch.context() as nfs:
        nfs.setattr(os, "unlink", busy)
        assert train("--save-interval=1") == 0
    assert RUN.steps == [2]
    assert "could not be deleted completely" in (RUN.path / "train.log").read_text()
    assert train("--resume", "--num-train-steps=3") == 0
    assert not list(RUN.path.glob(".*.draft"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_run_saves_and_resumes_where_file_locks_fail():
    library = Path("without_locks.so").absolute()
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-ldl"]
    subprocess.run(build, input=WITHOUT_LOCKS, text=True, check=True)

    def launch(*flags):
        line = train_args("--save-interval=1", "--log-interval=1", *flags)
        result = command(*line, env=os.environ | {"LD_PRELOAD": str(library)})
        assert result.returncode == 0, result.stderr

    launch("--num-train-steps=4", "--keep-period=2")
    unbroken = outcome(RUN)
    shutil.rmtree(RUN.checkpoint)
    launch("--num-train-steps=4", "--keep-period=2", "--resume")
    assert outcome(RUN) == unbroken
