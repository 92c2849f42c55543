"""What a run started from, and repeating a run."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainers
from tests.helpers import QUICK, outcome

TINY = ("--tiny", *QUICK)


def test_grpo_repeats_to_the_bit_after_its_parent_has_trained_on(book):
    imitation = ("train", "demo", *TINY, "--exp-name=sft", "--algorithm.simulator=None", "--no-keep-best")
    book(*imitation, "--algorithm.val-samples=4")
    book(
        "train", "demo_grpo", *TINY, "--exp-name=rl", "--num-train-steps=1", "--weight-loader.params-path=demo.tiny/sft"
    )
    book(*imitation, "--algorithm.val-samples=4", "--resume", "--num-train-steps=3")
    parent, first, again = map(
        trainers.Run, ("checkpoints/demo.tiny/sft", *(f"checkpoints/demo_grpo.tiny/{name}" for name in ("rl", "again")))
    )
    assert parent.steps == [2, 3]
    book("train", first.path / "config.json", "--exp-name=again")
    assert outcome(again) == outcome(first)
    assert (first.launches[0]["weights"]["step"], first.values["data.repo_id"]) == (2, None)

    book("convert", "demo_grpo.tiny/rl", "copy", "--to=openpi-torch")
    imitated, reinforced = book.json("lineage", "copy")
    assert (imitated["run"], imitated["step"], reinforced["datasets"]) == ("demo.tiny/sft", 2, ["reach"])
    assert imitated["sha256"] == first.launches[0]["weights"]["sha256"]
    assert parent.launches[0]["datasets"][0] in book("lineage", "copy")
    assert max(map(len, book("runs", "sft", "rl").splitlines())) <= 160

    shutil.rmtree(parent.path / "2")
    assert "gone or have changed" in book("train", first.path / "config.json", "--exp-name=third", status=2)
    book("train", first.path / "config.json", "--exp-name=third", "--weight-loader.pinned=None", "--dry-run")


def test_a_fine_tune_names_the_conventions_that_differ_and_a_new_path_drops_the_pin(book):
    book.train("a", "--data.use-delta-joint-actions")
    said = book.train("b", "--weight-loader.params-path=pick/a")
    assert "data.use_delta_joint_actions: true -> false" in said
    assert "the statistics" in said
    assert "differs from" not in book("train", "pick/b", "--exp-name=c", "--weight-loader.params-path=pick/b")
    assert [link["run"] for link in book.json("lineage", "pick/c")] == ["pick/a", "pick/b", "pick/c"]
    assert "different weights" in book("diff", "pick/b", "pick/c")


def test_a_resume_adds_a_link_only_for_other_data(book):
    book.train("a")
    book.train("a", "--resume", "--num-train-steps=3")
    book.train("a", "--resume", "--num-train-steps=4", "--data.exclude-episodes=0", "--allow-config-change")
    assert [link["step"] for link in book.json("lineage", "pick/a")] == [3, 4]


def test_a_rerun_agrees_until_the_transform_or_the_data_changes(book):
    book.train("a", "--log-interval=2", "--num-train-steps=3")
    book.train(
        "a",
        "--log-interval=2",
        "--num-train-steps=6",
        "--resume",
        "--seed=42",
        "--batch-size=2",
        "--allow-config-change",
    )
    before = {file: file.read_bytes() for file in Path("checkpoints").rglob("*") if file.is_file()}
    assert book.json("verify", "pick/a", "--rerun=3") | {"path": ""} == {
        "path": "",
        "ok": True,
        "steps": [0, 2, 3],
        "difference": None,
        "changed": [],
    }
    assert "up to step 2" in book("verify", "pick/a", "--rerun=1")

    book.edit("constants.py", "1.0", "57.3")
    said = book("verify", "pick/a", "--rerun=3", status=1)
    assert ("Step 0 differs" in said, "the code of the transform scale_arm" in said) == (True, True)
    book.edit("constants.py", "57.3", "1.0")

    file = next(Path("recordings/stack_cups/data").rglob("*.parquet"))
    table = pq.read_table(file)
    actions = pa.array([[own[0] ** 2, *own[1:]] for own in table["action"].to_pylist()], table["action"].type)
    pq.write_table(table.set_column(table.schema.get_field_index("action"), "action", actions), file)
    [cause] = book.json("verify", "pick/a", "--rerun=3", status=1)["changed"]
    assert cause.startswith("the data in")
    assert {file: file.read_bytes() for file in Path("checkpoints").rglob("*") if file.is_file()} == before


REWARD = """
import trainers

TARGET = 5


@trainers.register_reward("plan_len")
def plan_len(response, example):
    return -abs(len(response) - TARGET - example.row["extra_info"]["target_len"]) / 7 - 0.01
"""


@pytest.mark.slow
def test_a_graded_reward_on_own_prompts_trains_under_tiny_and_its_edit_is_named(book):
    book.add("entries.py", REWARD)
    rows = [
        {"prompt": f"Plan {number}.", "reward_model": {"ground_truth": "1"}, "extra_info": {"target_len": number}}
        for number in range(12)
    ]
    Path("plans.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    line = ("train", "smollm_grpo", *TINY, "--data.train-files=plans.jsonl", "--algorithm.reward=plan_len")
    assert "does not accept" not in book(*line)
    run = trainers.Run("checkpoints/smollm_grpo.tiny/x")
    assert ("reward" in run.latest, {"accuracy", "wrong_responses", "val_reward"} & run.latest.keys()) == (True, set())
    assert "--data.val-files" in book(*line, "--overwrite", "--data.val-files=builtin:sums/held_out", status=2)
    book("verify", run.path, "--rerun=1")

    book.edit("entries.py", "TARGET = 5", "TARGET = 50")
    assert "code.reward.plan_len" in book(*line, "--resume", "--num-train-steps=3", status=2)
    said = book("verify", run.path, "--rerun=1", status=1)
    assert ("Step 1 differs: reward was" in said, "the code of the reward plan_len" in said) == (True, True)
