"""What a run writes into its folder, and when it may replace that."""

import errno
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainers
from robots import UserError
from tests.helpers import column, record, tiny
from trainers.algorithms.supervised.training import SupervisedTraining
from trainers.errors import RunFailedError


def test_rows_are_means_over_their_interval_in_every_tracker():
    each = trainers.train(tiny("pi05_libero", "--num-train-steps=5", "--exp-name=each"))
    run = trainers.train(tiny("pi05_libero", "--num-train-steps=5", "--log-interval=3"))
    assert column(run, "step") == [3, 5]
    losses = column(each, "loss")
    assert column(run, "loss") == pytest.approx([np.mean(losses[:3]), np.mean(losses[3:])])

    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [3, 5]
    assert [event.value for event in events] == pytest.approx(column(run, "loss"))


def test_checkpoints_are_kept_at_the_period_and_at_the_end():
    run = trainers.train(tiny("pi05_libero", "--num-train-steps=7", "--save-interval=2", "--keep-period=4"))
    assert run.steps == [4, 7]


def test_resuming_drops_the_rows_beyond_the_checkpoint():
    run = trainers.train(tiny())
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 99.0}\n{"step": 4, "lo')
    trainers.train(tiny("pi05_libero", "--resume", "--num-train-steps=4"))
    assert column(run, "step") == [1, 2, 3, 4]
    assert 99.0 not in column(run, "loss")


def test_a_resume_that_changes_results_needs_a_flag_and_is_recorded():
    trainers.train(tiny())
    changed = ["--resume", "--num-train-steps=3", "--lr-schedule.peak-lr=0.01"]
    with pytest.raises(UserError, match=r"(?s)lr_schedule.peak_lr: 0.001 -> 0.01.*--allow-config-change"):
        trainers.train(tiny("pi05_libero", *changed))
    run = trainers.train(tiny("pi05_libero", *changed, "--allow-config-change"))
    launches = json.loads((run.path / "provenance.json").read_text())["launches"]
    assert [[change["path"] for change in launch["changes"]] for launch in launches] == [[], ["lr_schedule.peak_lr"]]


def test_a_dataset_may_move_between_launches_but_not_change():
    def launch(folder, steps):
        flags = ["--resume-or-start", "--data.repo-id", folder, "--num-train-steps", steps, "--micro-batch-size", steps]
        return trainers.train(tiny("pi05_lerobot", *flags))

    launch(record("here"), 1)
    assert column(launch(Path("here").rename("there"), 2), "step") == [1, 2]
    with pytest.raises(UserError, match="the content of the data"):
        launch(record("other", lengths=(5, 3, 5)), 3)


def test_a_run_is_replaced_only_on_request_and_only_after_the_checks():
    run = trainers.train(tiny("pi05_libero", "--num-train-steps=3"))
    (run.path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--resume to continue it, --overwrite"):
        trainers.train(tiny())
    with pytest.raises(UserError, match="does not exist"):
        trainers.train(tiny("pi05_libero", "--overwrite", "--weight-loader.params-path=/nowhere"))
    with pytest.raises(UserError, match="trained as another model"):
        trainers.train(tiny("pi05_libero", "--resume", "--num-train-steps=4", "--model.action-dim=16"))
    with run.locked(), pytest.raises(UserError, match="Another process"):
        trainers.train(tiny("pi05_libero", "--overwrite"))
    assert (run.steps, column(run, "step")) == ([3], [1, 2, 3])

    trainers.train(tiny("pi05_libero", "--overwrite"))
    assert (run.steps, column(run, "step"), run.config.overwrite) == ([2], [1, 2], False)
    assert (run.path / "notes.txt").read_text() == "mine"


def test_a_folder_of_openpis_is_never_overwritten():
    Path("checkpoints/pi05_libero.tiny/x/29999/params").mkdir(parents=True)
    with pytest.raises(UserError, match="not a trainbook run"):
        trainers.train(tiny("pi05_libero", "--overwrite"))


def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint():
    run = trainers.train(tiny())
    with pytest.raises(RunFailedError, match="3 steps in a row were skipped"):
        trainers.train(
            tiny(
                "pi05_libero", "--resume", "--num-train-steps=9", "--lr-schedule.peak-lr=1e30", "--allow-config-change"
            )
        )
    with pytest.raises(RunFailedError, match="were not saved"):
        trainers.train(
            tiny(
                "pi05_libero", "--resume", "--num-train-steps=3", "--lr-schedule.peak-lr=1e30", "--allow-config-change"
            )
        )
    assert (run.status["state"], run.steps) == ("failed", [2])


def fill_the_disk(monkeypatch):
    """From now on, no new file can be written."""

    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)


@pytest.mark.parametrize("moment", [(SupervisedTraining, "take_samples"), (trainers.Run, "set_status")])
def test_a_run_that_fails_on_a_full_disk_is_listed_as_failed(monkeypatch, moment):
    original = getattr(*moment)
    monkeypatch.setattr(*moment, lambda *args, **more: (original(*args, **more), fill_the_disk(monkeypatch))[0])
    with pytest.raises((RunFailedError, OSError)):
        trainers.train(tiny("pi05_libero", "--run-dir=run"))
    assert trainers.Run("run").state == "failed"
    assert "No space left" in trainers.Run("run").status["reason"]


@pytest.mark.parametrize("call", ["fsync", "rename"])
def test_storage_that_cannot_take_a_checkpoint_is_refused_before_the_first_step(monkeypatch, call):
    def fail(*_):
        raise OSError(errno.EPERM, "Not on this mount")

    Path("mount").mkdir()
    monkeypatch.setattr(os, call, fail)
    with pytest.raises(UserError, match=r"cannot be saved in .*mount: .*Not on this mount.* another --run-dir"):
        trainers.train(tiny("pi05_libero", "--run-dir=mount/run"))
    assert not list(Path("mount").iterdir())


def test_the_latest_values_are_read_a_row_at_a_time():
    rows = [{"step": 0, "val_loss": 2.0}, *({"step": step, "note": "x" * 1000} for step in range(1, 2001))]
    Path("metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9999}')
    tracemalloc.start()
    latest, (_, peak) = trainers.Run(".").latest, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (latest["step"], latest["val_loss"]) == (2000, 2.0)
    assert peak < Path("metrics.jsonl").stat().st_size / 4
