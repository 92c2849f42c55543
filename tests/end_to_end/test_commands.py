"""The installed commands."""

import json
import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest

import trainers
from registry.flat import declared_fields
from tests.helpers import column, command, command_line, record
from trainers.cli import main

QUICK = ("pi05_libero", "--tiny", "--exp-name", "x", "--backend", "torch")
RUN = Path("checkpoints/pi05_libero.tiny/x")


@pytest.mark.parametrize(
    ("args", "answer"),
    [
        (("train", "pi05_libro", "--exp-name", "x"), "Did you mean pi05_libero"),
        (("train", "pi05_libero", "--batch-sise", "3"), "Did you mean --batch-size"),
        (("train", "pi05_libero", "--tinny"), "Did you mean --tiny"),
        (("train",), "name comes first"),
        (("compute-norm-stats", "--config-name", "pi0_alohaa"), "Did you mean pi0_aloha"),
        (("trainbook", "serve", "checkpoint", "--prot", "1"), "Did you mean --port"),
        (("trainbook", "diff", "demo", "demo_gpro"), "Did you mean demo_grpo"),
        (("trainbook", "trian"), "Did you mean train"),
    ],
)
def test_a_typo_is_answered_before_anything_heavy_is_imported(args, answer):
    result = command(*args, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert answer in result.stderr
    assert "Traceback" not in result.stderr
    assert "trainers.cli" in imported
    assert not imported & {"numpy", "jax", "torch", "pyarrow", "av", "wandb", "tensorstore", "typeguard"}


def test_help_explains_the_fields_with_the_entrys_values():
    result = command("train", "pi05_libero", "--help", env=os.environ | {"COLUMNS": "400"})
    assert result.returncode == 0
    assert "Camera that shows the scene. (default: image)" in result.stdout
    assert f"{declared_fields()['num_train_steps'].metadata['help']} (default: 30000)" in result.stdout
    assert "--lr-schedule.type {cosine,rsqrt,constant}" in result.stdout


def test_a_dry_run_writes_nothing_and_says_what_it_could_not_check(capsys):
    assert main(["train", *QUICK, "--dry-run"]) == 0
    assert "Not checked: the dataset" in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_an_entry_without_a_dataset_asks_for_one(capsys):
    assert main(["train", "pi0_aloha", "--exp-name", "x"]) == 2
    assert "Pass --data.repo-id" in capsys.readouterr().err


@pytest.mark.slow
def test_overrides_win_over_tiny_and_wandb_goes_offline_without_a_login(tmp_path):
    # Should it go online after all, it would find only a closed port on this machine.
    environment = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_API_KEY")}
    environment |= {"NETRC": str(tmp_path / "no-netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    result = command("train", *QUICK, "batch_size=4", "--num_train_steps=2", env=environment)

    assert result.returncode == 0, result.stderr
    assert "generated dataset" in result.stdout
    assert (result.stdout + result.stderr).count("wandb is offline") == 1
    assert json.loads((RUN / "config.json").read_text())["batch_size"] == 4
    assert {"config.json", "provenance.json", "status.json", "metrics.jsonl", "train.log", "tensorboard", "2"} <= {
        path.name for path in RUN.iterdir()
    }
    (log,) = RUN.glob("wandb/offline-run-*/*.wandb")
    assert repr(column(trainers.Run(RUN), "loss")[-1]).encode() in log.read_bytes()


@pytest.mark.slow
def test_a_terminal_shows_a_progress_bar_and_closing_it_saves_the_run():
    ours, theirs = pty.openpty()
    line = command_line("train", *QUICK, "--no-wandb-enabled", "--num-train-steps=100000", "--num-workers=0")
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while not re.search(rb"[1-9]/100000", shown):
            shown += os.read(ours, 4096)
        os.close(ours)
        process.send_signal(signal.SIGHUP)
    run = trainers.Run(RUN)
    assert (process.returncode, run.status["state"], run.steps) == (129, "stopped", column(run, "step")[-1:])


@pytest.mark.slow
def test_a_video_that_breaks_mid_run_fails_it_with_the_files_name():
    video = sorted(record("data", video=True, episodes_per_file=1).rglob("*.mp4"))[1]
    content = video.read_bytes()
    start, stop = content.index(b"mdat") + 4, content.index(b"moov") - 4
    video.write_bytes(content[:start] + b"\xff" * (stop - start) + content[stop:])  # its header is still sound
    result = command("train", "pi05_lerobot", *QUICK[1:], "--no-wandb-enabled", "--data.repo-id=./data")
    assert result.returncode == 1
    assert video.name in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_learns(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    result = command("train", "demo", "--exp-name", "first")
    assert result.returncode == 0, result.stderr
    run = trainers.Run("checkpoints/demo/first")
    success = column(run, "success_rate")
    assert success[0] < 0.35
    assert success[-1] >= 0.8
    assert (run.path / "loss.png").stat().st_size > 5_000
    assert (run.path / "rollouts.mp4").stat().st_size > 5_000
