"""Saving, keeping, verifying and falling back, through the commands."""

import json
import resource
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import trainers
from tests.helpers import column, edit_json, flip_byte, outcome, record, start, train, wait_until
from trainers.checkpoint import state
from trainers.cli import main

RUN = trainers.Run("checkpoints/pi05_libero.tiny/x")
CHUNK = "train_state/adam_nu.PaliGemma.llm.layers.mlp.linear/1.0.0"

DAMAGE = {
    "a flipped byte": lambda folder: flip_byte(folder / CHUNK, 100),
    "a missing chunk": lambda folder: (folder / CHUNK).unlink(),
    "a cut chunk": lambda folder: (folder / CHUNK).write_bytes(b"1234"),
    "missing weights": lambda folder: shutil.rmtree(folder / "params"),
    "a missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "an altered manifest": lambda folder: edit_json(folder / "manifest.json", lambda values: values.update(step=3)),
    "altered statistics": lambda folder: flip_byte(next(folder.rglob("norm_stats.json")), 200),
}


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written(backend, monkeypatch):
    def slowly(folder, *args):
        if folder.parent.name.startswith(".2."):
            wait_until(lambda: RUN.latest["step"] >= 4)
            seen.append(RUN.steps)
        return write_slice(folder, *args)

    flags = (f"--backend={backend}", "--num-train-steps=4", "--save-interval=2", "--keep-last=2")
    assert train(*flags, "--run-dir=direct", "--save-buffer-gb=0") == 0
    seen, write_slice = [], state.write_slice
    monkeypatch.setattr(state, "write_slice", slowly)
    assert train(*flags) == 0
    assert seen
    assert not any(seen)
    for step in "24":
        manifests = [json.loads((run / step / "manifest.json").read_text()) for run in (RUN.path, Path("direct"))]
        assert manifests[0]["arrays"] == manifests[1]["arrays"]


def test_a_save_holds_no_more_than_its_buffer_once_training_goes_on(monkeypatch):
    def counting(*args):
        if started.is_set():
            held.append(args[-1].nbytes)
        return write_slice(*args)

    held, started, write_slice, in_background = [], threading.Event(), state.write_slice, state.in_background
    monkeypatch.setattr(state, "write_slice", counting)
    monkeypatch.setattr(state, "in_background", lambda function: started.set() or in_background(function))
    assert train("--save-buffer-gb=0.001") == 0
    assert 0.7e6 < sum(held) <= 1e6


def test_the_best_checkpoint_is_saved_and_kept():
    # The rate grows until it undoes what was learnt.
    flags = ["--data.repo-id", record("data"), "--data.val-fraction=0.3", "--ema-decay=None"]
    flags += ["--lr-schedule.peak-lr=0.2", "--lr-schedule.warmup-steps=5"]
    assert train(*flags, "--run-dir=run", "--num-train-steps=5", "--eval-interval=1", entry="pi05_lerobot") == 0
    run = trainers.Run("run")
    best = 1 + int(np.argmin(column(run, "val_loss")[1:]))
    assert best < 5
    assert (run.steps, run.best_checkpoint) == ([best, 5], run.path / str(best))


@pytest.mark.slow
def test_a_file_size_limit_fails_the_save_and_spares_the_earlier_one():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert train() == 0
    with start("--resume", "--num-train-steps=100000", "--save-interval=2", preexec_fn=limit) as process:
        _, error = process.communicate(timeout=90)
    assert (process.returncode, RUN.state, RUN.steps) == (1, "failed", [2])
    assert "Step 4 could not be saved" in error
    assert "File too large. Make room" in error
    assert "Traceback" not in error
    assert not list(RUN.path.glob(".*.draft"))
    assert main(["verify", str(RUN.checkpoint)]) == 0
    assert train("--resume", "--num-train-steps=4") == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    flags = ("--num-train-steps=4", "--save-interval=2", "--keep-last=2", f"--assets-base-dir={folder}/assets")
    with start(*flags, cwd=folder, stdout=subprocess.DEVNULL) as process:
        assert process.wait() == 0
    return folder, flags


@pytest.fixture
def flags(finished):
    """Copies a finished run to `RUN`, and gives the flags that it was trained with."""
    shutil.copytree(finished[0] / "checkpoints", "checkpoints")
    return finished[1]


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_and_a_resume_falls_back_without_deleting(damage, flags, capsys):
    whole = outcome(RUN)
    DAMAGE[damage](RUN.path / "4")
    left = sorted(path.relative_to(RUN.path / "4") for path in (RUN.path / "4").rglob("*"))
    assert [main(["verify", str(path)]) for path in (RUN.path, RUN.path / "4", RUN.path / "2")] == [1, 1, 0]
    capsys.readouterr()

    assert train(*flags, "--resume") == 0
    assert "Trying the checkpoint before it" in capsys.readouterr().out
    assert sorted(path.relative_to(RUN.path / "4.damaged") for path in (RUN.path / "4.damaged").rglob("*")) == left
    assert outcome(RUN) == whole
    assert main(["verify", str(RUN.path)]) == 0


def test_a_run_whose_checkpoints_are_all_damaged_is_not_restarted(flags, capsys):
    for step in "24":
        flip_byte(RUN.path / step / CHUNK)
    assert train(*flags, "--resume-or-start") == 2
    assert "Every checkpoint" in capsys.readouterr().err
    assert (RUN.steps, RUN.state, column(RUN, "step")) == ([2, 4], "finished", [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda: shutil.rmtree(RUN.path / "4"), "no checkpoint of the last step, 4"),
        (lambda: shutil.rmtree(RUN.path / "tensorboard"), "events do not reach"),
        (lambda: (RUN.path / "config.json").unlink(), "config.json"),
        (lambda: (RUN.path / "metrics.jsonl").write_text(""), "no row for the last step"),
        (lambda: RUN.set_status("running", 4), "is killed, not finished"),
    ],
)
def test_verify_holds_a_run_to_its_target(change, complaint, flags, capsys):
    assert main(["verify", str(RUN.path)]) == 0
    capsys.readouterr()
    change()
    assert main(["verify", str(RUN.path), "--format=json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], len(report["problems"])) == (False, 1)
    assert complaint in report["problems"][0]


def test_verify_passes_nothing_that_it_cannot_check():
    from tests.vectors import REFERENCE

    assert [main(["verify", str(path)]) for path in ("nowhere", ".", REFERENCE / "pi05")] == [2, 2, 1]
