"""The ways to continue a run, and what they refuse, through the commands."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import trainers
from robots import transforms
from tests.helpers import ROOT, column, command, outcome, record, slow_on_jax, train, train_args
from trainers.cli import main

RUN = trainers.Run("checkpoints/pi05_libero.tiny/x")


def test_a_name_without_a_run_gets_the_near_ones_and_none_leaves_the_base_folder(capsys):
    assert train("--exp-name=stack-cups") == 0
    assert train("--exp-name=stack_cup", "--resume") == 2
    assert "Did you mean stack-cups?" in capsys.readouterr().err
    assert [train(f"--exp-name={name}") for name in ("..", "../up", "/tmp/x", "a/../..")] == [2] * 4


def test_resume_from_continues_exactly_into_a_new_run_and_leaves_the_old(capsys):
    assert train("--num-train-steps=4", "--save-interval=2", "--keep-last=2", "--log-interval=3") == 0
    before = {file: file.stat().st_mtime_ns for file in RUN.path.rglob("*")}
    fork = ("--exp-name=fork", "--log-interval=3", "--resume-from", RUN.path / "2")
    assert train(*fork, "--num-train-steps=4", "--seed=1") == 2
    assert "seed: 42 -> 1" in capsys.readouterr().err
    assert train(*fork) == 2  # no step is left to take
    assert train(*fork, "--num-train-steps=4", "--exp-name=x", "--overwrite") == 2
    assert train(*fork, "--num-train-steps=4") == 0

    forked = trainers.Run(RUN.path.with_name("fork"))
    assert outcome(forked) == outcome(RUN) | {"steps": [4]}
    assert before == {file: file.stat().st_mtime_ns for file in RUN.path.rglob("*")}

    shutil.rmtree(forked.checkpoint)  # as if killed before its first save
    assert train("--exp-name=fork", "--log-interval=3", "--num-train-steps=4", "--resume") == 0
    assert json.loads((forked.path / "provenance.json").read_text())["launches"][-1]["step"] == 2


def test_a_run_dir_may_hold_a_launchers_logs_but_nothing_that_would_be_replaced(capsys):
    Path("job/0").mkdir(parents=True)
    Path("job/0/stdout.log").write_text("launching")
    job = ("--run-dir=job", "--exp-name=None")
    assert [train(*job, flag) for flag in ("--resume", "--resume-or-start", "--resume-or-start", "--overwrite")] == [
        2,
        0,
        0,
        0,
    ]
    assert (trainers.Run("job").steps, Path("job/0/stdout.log").read_text()) == ([2], "launching")

    Path("theirs").mkdir()
    Path("theirs/status.json").write_text('{"state": "queued"}')
    assert train("--run-dir=theirs", "--overwrite") == 2
    assert "holds status.json, and is not a trainbook run. Pass another --run-dir" in capsys.readouterr().err
    assert [file.name for file in Path("theirs").iterdir()] == ["status.json"]


def test_inputs_are_only_read_and_statistics_come_from_the_checkpoint(capsys):
    assert train("--run-dir=base") == 0
    data = record("data")
    inputs = {path: path.stat().st_mtime_ns for root in (data, Path("base")) for path in (root, *root.rglob("*"))}
    Path("closed").touch()  # unlike a folder's mode, a file in the way stops root too
    flags = ["--data.repo-id=./data", "--weight-loader.params-path=./base", "--run-dir=run", "--resume-or-start"]
    assert train(*flags, "--assets-base-dir=closed/assets", entry="pi05_lerobot") == 0
    assert "kept only in the checkpoints" in capsys.readouterr().out
    assert train(*flags, "--num-train-steps=3", entry="pi05_lerobot") == 0
    assert "Statistics (the checkpoint's)" in capsys.readouterr().out
    assert inputs == {path: path.stat().st_mtime_ns for path in inputs}


@transforms.register("poison_row_seven")
class PoisonRowSeven(transforms.Transform):
    def forward(self, sample):
        if sample["image"] and sample["state"][0] == 7:
            return {**sample, "actions": sample["actions"] * 1e30}  # its square overflows
        return sample


@pytest.mark.slow
@slow_on_jax
def test_a_step_that_is_not_finite_is_skipped_with_its_samples_named(backend, capsys):
    def launch(*more):
        flags = [
            "--data.repo-id=./data",
            "--data.transforms=poison_row_seven",
            "--batch-size=4",
            f"--backend={backend}",
        ]
        return train(*flags, "--resume-or-start", "--save-interval=1", "--keep-last=9", *more, entry="pi05_lerobot")

    record("data")
    assert launch("--run-dir=run", "--num-train-steps=6") == 0
    assert capsys.readouterr().out.count("The loss is not finite on episode 1, frame 2.") == 2  # once an epoch
    run = trainers.Run("run")
    assert (len(column(run, "loss")), run.latest["skipped_steps"]) == (4, 2)
    skipped = next(row["step"] for row in run.metrics if "loss" not in row and row["step"] > 1)
    np.testing.assert_equal(*(trainers.read_params(run.path / str(step)) for step in (skipped - 1, skipped)))
    assert all(np.isfinite(array).all() for array in trainers.read_params(run).values())

    # Adam's count goes on over a skipped step, as it does in a run that resumes after one.
    assert launch("--run-dir=resumed", "--num-train-steps=4") == launch("--run-dir=resumed", "--num-train-steps=6") == 0
    assert outcome(trainers.Run("resumed")) == outcome(run)

    assert launch("--run-dir=run", "--num-train-steps=12", "--max-skipped-steps=1") == 1
    assert "episode 1, frame 2" in run.status["reason"]


@pytest.mark.slow
def test_a_wandb_run_continues_under_its_id():
    for steps in (1, 2):
        assert (
            command(*train_args("--wandb-enabled", "--resume-or-start", f"--num-train-steps={steps}")).returncode == 0
        )
    assert [file.name for file in RUN.path.glob("wandb/offline-run-*/*.wandb")] == [
        f"run-{(RUN.path / 'wandb_id.txt').read_text()}.wandb"
    ] * 2


@pytest.mark.slow
def test_a_wandb_that_fails_does_not_end_training(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "no such mode")
    result = command(*train_args("--wandb-enabled"))
    assert (result.returncode, RUN.state) == (0, "finished")
    assert "Going on without wandb" in result.stdout


@pytest.mark.parametrize("version", [1])
@slow_on_jax
def test_a_stored_run_opens_and_resumes(version, backend):
    """These archives are never made again: they are what users of each format have on their disks."""
    with tarfile.open(ROOT / f"tests/stored/format_{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    run = trainers.Run("run")
    assert main(["verify", "run"]) == main(["runs", "run"]) == 0
    request = {
        "observation.state": np.zeros(3),
        "observation.images.top": np.zeros((32, 48, 3), np.uint8),
        "prompt": "task 0",
    }
    assert trainers.load_policy(run, backend).infer(request)["actions"].shape == (3, 3)

    assert main(["train", "run", "--run-dir=run", "--resume", "--num-train-steps=4", f"--backend={backend}"]) == 0
    # What the release that wrote it logged when it went on without a break.
    assert column(run, "loss") == pytest.approx([1.44746387, 2.12025428, 1.64157486, 1.24512661], rel=1e-4)
    assert column(run, "val_loss")[-1] == pytest.approx(1.88717485, rel=1e-4)
    assert main(["verify", "run"]) == 0
