"""Names for results, paths from a subfolder, and the messages that a lab meets."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import registry
import trainers
from tests.helpers import QUICK, tiny
from trainers.runs.tracking.wandb_sink import WandbSink


def test_the_best_step_has_a_name_and_evaluations_stay_with_the_run(book):
    book.train("a")
    book.train("a", "--resume", "--num-train-steps=3", "--lr-schedule.peak-lr=100", "--allow-config-change")
    for name in ("pick/a/best", "checkpoints/pick/a/best", "pick/a/2"):
        assert book.json("eval", name)["checkpoint"].endswith("pick/a/2")
    assert "eval.png exists, and is overwritten" in book("eval", "pick/a")
    [row] = book.json("runs")
    assert (row["best_step"], [own["step"] for own in row["evaluations"]]) == (2, [2, 2, 2, 3])
    assert len(list(Path("checkpoints/pick/a/evaluations").glob("*/plot.png"))) == 4
    assert f"{row['evaluations'][-1]['value']:.4g}@3" in book("runs")

    book("verify", "pick/a/best")
    book("convert", "pick/a/best", "copy", "--to=hf")
    assert book.json("lineage", "copy")[-1]["step"] == 2
    book.train("b", "--weight-loader.params-path=pick/a/best", "--data.val-fraction=0")
    assert trainers.Run("checkpoints/pick/b").launches[0]["weights"]["step"] == 2
    assert "has no best checkpoint" in book("eval", "pick/b/best", status=2)
    with book.process():
        assert trainers.load_policy("pick/a/best").config.num_train_steps == 2


def test_a_second_evaluation_in_a_simulator_gets_a_folder_of_its_own(book):
    book("train", "demo", "--tiny", *QUICK, "--algorithm.simulator=None", "--data.val-fraction=0")
    for _ in range(2):
        book("eval", "demo.tiny/x", "--sim=reach", "--trials=1", "--videos=0", "--backend=torch", "--max-steps=2")
    assert sorted(own.name for own in Path().glob("eval_*")) == ["eval_reach", "eval_reach-2"]
    assert "eval_success_rate/reach" in book("runs")


def test_commands_work_from_a_subfolder_and_its_own_runs_are_still_found(book):
    Path("notebooks/recordings/stack_cups/meta").mkdir(parents=True)  # not the entry's
    book.train("a")
    book.train("b", folder="notebooks")
    runs = {name: trainers.Run(f"checkpoints/pick/{name}") for name in "ab"}
    assert runs["a"].launches[0]["fingerprint"] == runs["b"].launches[0]["fingerprint"]
    assert [own.name for own in Path("notebooks").iterdir()] == ["recordings"]

    shutil.copytree("recordings/stack_cups", "notebooks/typed")
    book.train("c", "--data.repo-id=./typed", "--checkpoint-base-dir=out", folder="notebooks")
    assert trainers.Run("notebooks/out/pick/c").launches[0]["datasets"] == [str(book.root / "notebooks/typed")]

    Path("notebooks/checkpoints/pick").mkdir(parents=True)
    runs["b"].path.rename("notebooks/checkpoints/pick/b")
    assert [row["name"] for row in book.json("runs", folder="notebooks")] == ["pick/a", "pick/b"]
    book.train("b", "--resume", "--num-train-steps=3", folder="notebooks")
    assert trainers.Run("notebooks/checkpoints/pick/b").steps[-1] == 3
    assert book.json("eval", "pick/a", folder="notebooks")["trained_on"] is False


def test_a_notebook_cell_may_run_twice(book):
    cell = (
        "import attrs, registry\nfrom robots import transforms\n"
        "@transforms.register('mine')\nclass Mine(transforms.Transform): pass\n"
        "registry.register(attrs.evolve(registry.get('demo'), name='mine', seed=SEED))"
    )
    with book.process():
        for seed in (1, 2):
            exec(compile(cell, f"<cell {seed}>", "exec"), {"__name__": "notebook", "SEED": seed})
        assert registry.get("mine").seed == 2


@pytest.mark.parametrize(
    ("variable", "flags", "group"), [("", (), "demo.tiny"), ("g", (), "g"), ("g", ("wandb_group=h",), "h")]
)
def test_the_wandb_group_is_the_users(monkeypatch, variable, flags, group):
    monkeypatch.setenv("WANDB_RUN_GROUP", variable)
    with mock.patch("wandb.init") as init, mock.patch("wandb.setup"):
        WandbSink(trainers.Run("."), tiny("demo", *flags))
    assert init.call_args.kwargs["group"] == group


@pytest.mark.parametrize(
    ("line", "wanted", "unwanted"),
    [
        ("train demo --tiny -m seed=0,1,2", "trainbook sweep", "True or False"),
        ("train demo --label x", "See --help", "Did you mean"),
        ("train demo --algorithm.loss l1", "is not a flag", "kl-coef"),
        ("prune", "trainbook gc", "Did you mean"),
        ("sweep s.yaml", "must name an entry", "NAME [overrides]"),
    ],
)
def test_a_habit_from_elsewhere_gets_an_answer_that_helps(book, line, wanted, unwanted):
    Path("s.yaml").write_text(
        json.dumps({"command": ["train", "${args}"], "method": "grid", "parameters": {"seed": {"values": [1]}}})
    )
    said = book(*line.split(), status=2)
    assert (wanted in said, unwanted in said) == (True, False), said
