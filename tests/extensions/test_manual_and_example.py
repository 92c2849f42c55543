"""The commands of docs/extending.md work, and the example lab learns."""

import json
import os
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import trainers
from tests.extensions import lab
from tests.extensions.lab import BLOCKS, FILES, QUICK, train
from tests.helpers import ROOT, column, command
from trainers.cli import main


def test_the_manuals_excerpts_are_the_examples_code():
    excerpts = [(title, code) for _, title, code in BLOCKS if "/" in title]
    assert excerpts
    for title, code in excerpts:
        assert code in (ROOT / title).read_text(), title
    assert all(title for language, title, _ in BLOCKS if language != "sh"), "A block without a title is never run."


def test_the_manuals_commands_work(repository, monkeypatch):
    repository("experiments.py", "schedules.py")
    Path("script.py").write_text(FILES["script.py"])
    for line in (line for language, _, code in BLOCKS if language == "sh" for line in code.splitlines()):
        program, *words = shlex.split(line)
        words += [*QUICK, "--num-train-steps=2"] * (program != "trainbook")
        if program == "python":
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0])
        else:
            assert main(words if program == "trainbook" else [program, *words]) == 0, line
    runs = {name: trainers.Run(f"checkpoints/conv/{name}") for name in "abcd"}
    assert [run.values["model.width"] for run in runs.values()] == [128, 128, 64, 16]
    assert column(runs["c"], "learning_rate") == [1e-3, 1e-3]


def test_listing_the_example_imports_no_framework():
    result = command("trainbook", "list", cwd=lab.EXAMPLE, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert ("dock_grpo" in result.stdout, "registry" in imported) == (True, True)
    assert not imported & {"torch", "jax"}


@pytest.mark.slow
def test_the_examples_model_learns_to_dock_from_its_source_with_its_loss(repository, capsys):
    repository("docking.py")
    lab.record_docking(200)
    assert main(["train", "dock", "--run-dir=run", "--no-wandb-enabled"]) == 0
    first, *_, last = column(trainers.Run("run"), "success_rate")
    assert first < 0.2 < 0.7 < last
    first, *_, last = column(trainers.Run("run"), "absolute_error")
    assert last < first / 2
    capsys.readouterr()
    assert main(["eval", "run", "--sim=dock", "--videos=0", "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["success_rate"] > 0.7


def test_grpo_trains_a_small_pi05_on_the_examples_reward(dock):
    imitation = ("--data.type=my_lab.npz", "--data.repo-id=recordings/dock", "--data.robot=cart", "--backend=torch")
    train("demo", "start", 1, *imitation, "--algorithm.simulator=None")
    sizes = ("--algorithm.episodes-per-step=8", "--algorithm.parallel-episodes=8", "--algorithm.eval-episodes=4")
    run = train("dock_grpo", "run", 1, "--weight-loader.params-path=start", "--batch-size=48", *sizes)
    (reward,), (norm,) = column(run, "reward"), column(run, "grad_norm")
    assert reward * 8 != round(reward * 8)  # distances count, and not successes alone
    assert norm > 0
