"""pi0-FAST from the dataset to the robot's actions."""

import json
import shutil

import numpy as np
import pytest

import trainers
from robots import UserError
from robots.datasets.writer import Recording, write_dataset
from robots.fast_codec import UndecodableError
from tests.helpers import column, outcome, request_for, tiny, train
from trainers.cli import main

ENTRY = "pi0_fast_libero"


@pytest.mark.slow
def test_backends_agree_with_lora_and_a_resumed_run_keeps_its_codec():
    def run(name, *flags):
        return trainers.train(tiny(f"{ENTRY}_low_mem_finetune", "--exp-name", name, "--batch-size=4", *flags))

    whole = run("whole")
    np.testing.assert_allclose(column(run("jax", "--backend=jax"), "loss"), column(whole, "loss"), rtol=1e-5)
    shutil.copytree(whole.checkpoint / "assets/action_tokenizer", "codec")
    run("halves", "--num-train-steps=1", "--model.action-tokenizer=./codec")
    shutil.rmtree("codec")
    assert outcome(run("halves", "--resume", "--model.action-tokenizer=./codec")) == outcome(whole)

    assert main(["convert", str(whole.path), "merged", "--to", "trainbook"]) == 0
    assert main(["convert", str(whole.path), "other", "--to", "rlinf"]) == 2
    policies = [trainers.load_policy(path, "torch") for path in (whole.path, "merged")]
    request = request_for(policies[0].robot)
    np.testing.assert_array_equal(*(policy.outputs([request])[0]["tokens"][:20] for policy in policies))
    with pytest.raises(UndecodableError, match="no valid chunk of actions"):
        policies[0].infer(request)


@pytest.mark.slow
def test_it_learns_the_actions_of_each_task_and_serves_them_on_either_backend(tmp_path, capsys):
    moves = {"go left": [-1.0, 0.5], "go right": [1.0, -0.25]}
    recordings = [
        Recording(task, {"observation.state": np.zeros((4, 1)), "action": np.tile(move, (4, 1))}, {})
        for task, move in moves.items()
    ]
    write_dataset(tmp_path / "data", recordings, fps=10, robot_type="test", names={})
    model = ["--model.type=pi0_fast", "--model.action-tokenizer=builtin:fit", "--model.action-dim=2"]
    sizes = ["--model.action-horizon=2", "--model.image-size=14", "--batch-size=4", "--num-train-steps=150"]
    rate = ["--lr-schedule.peak-lr=3e-3", "--algorithm.no-augment", "--log-interval=50"]
    run = trainers.train(tiny("pi05_lerobot", "--data.repo-id=./data", *model, *sizes, *rate))
    for backend in ("jax", "torch"):
        policy = trainers.load_policy(run.path, backend)
        actions = policy.infer_batch([{policy.robot.state_keys[0]: [0.0], "prompt": task} for task in moves])
        np.testing.assert_allclose(actions, [[move] * 2 for move in moves.values()], atol=0.03)

    capsys.readouterr()
    assert main(["eval", str(run.path), "--backend=torch", "--format=json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["chunks"], report["failed_chunks"], report["trained_on"]) == (4, 0, True)
    assert all(joint["largest_error"] < 0.03 < joint["spread"] for joint in report["joints"])


def test_what_it_cannot_honour_is_refused_and_cut_chunks_are_counted(capsys):
    flags = ("--model.action-dim=8", "--algorithm.mask-padded-steps", "--model.action-tokenizer=/nowhere")
    with pytest.raises(UserError) as raised:
        trainers.train(tiny(ENTRY, *flags))
    for fix in ("--model.action-dim 7", "--algorithm.no-mask-padded-steps", "/nowhere does not exist"):
        assert fix in str(raised.value)
    assert train("--model.max-token-len=96", "--num-train-steps=1", entry=ENTRY) == 0
    assert "sampled chunks do not fit into 96 tokens" in capsys.readouterr().out
