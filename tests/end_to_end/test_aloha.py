"""The ALOHA simulators on the real MuJoCo, and a real Gymnasium environment."""

import json

import numpy as np
import pytest

import trainers
from robots.sim import Rules, aloha
from robots.suites import suite
from tests.extensions import lab
from tests.helpers import column, tiny
from trainers.cli import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(any(aloha.Aloha.problems()), reason="gym-aloha or its GL library is missing"),
]
TASKS = {"aloha_transfer_cube": aloha.TransferCube, "aloha_insertion": aloha.Insertion}


@pytest.mark.parametrize("name", TASKS)
def test_the_expert_succeeds_and_standing_still_reaches_no_stage(name):
    def play(seed, act):
        world.reset(0, np.random.default_rng(seed))
        steps = [world.step(act())]
        while not steps[-1].ending:
            steps.append(world.step(act()))
        return steps, world.observe()

    world = TASKS[name](suite(name), Rules())
    played = [play(seed, world.expert_action) for seed in (0, 1, 2, 0)]
    for steps, _ in played:
        assert (steps[-1].outcome, steps[-1].stage) == ("success", 3)
        assert {0, 1} < {step.stage for step in steps}  # a well-aimed peg never touches the socket
    np.testing.assert_equal(played[3], played[0])

    world.reset(0, np.random.default_rng(0))
    at_rest = world.observe()["state"]
    steps, seen = play(0, lambda: at_rest)
    assert (len(steps), steps[-1].ending, max(step.stage for step in steps)) == (400, "failure", 0)
    np.testing.assert_allclose(seen["state"], at_rest, atol=0.02)
    top = seen["images"]["cam_high"].astype(int)
    assert top.shape == (480, 640, 3)
    assert (top[:, 320:, 0] - top[:, 320:, 1] > 100).sum() > 100  # the red object, on the right


@pytest.mark.parametrize(
    ("entry", "name"), [("act_aloha_sim_insertion", "aloha_insertion"), ("pi0_aloha_sim", "aloha_transfer_cube")]
)
def test_a_tiny_policy_plays_and_its_stages_are_reported(entry, name, capsys):
    playing = [f"--algorithm.simulator={name}", "--algorithm.eval-episodes=1", "--algorithm.max-episode-steps=3"]
    run = trainers.train(tiny(entry, *playing))
    assert [column(run, f"{stage}_rate") for stage in suite(name).stages] == [[0, 0]] * 3
    capsys.readouterr()
    assert (
        main(
            [
                "eval",
                str(run.path),
                f"--sim={name}",
                "--backend=torch",
                "--trials=1",
                "--max-steps=3",
                "--ensemble=0.01",
                "--format=json",
            ]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (tuple(report["stages"]), report["actions_per_call"]) == (suite(name).stages, 1)
    assert [trial["steps"] for trial in report["trials"]] == [3]


def test_the_manuals_pusht_plays(capsys):
    pytest.importorskip("gym_pusht")
    with lab.inside(lab.write(".", "pusht.py")):
        run = lab.train("act_lerobot", "run", 1, "--tiny", "--data.robot=pusher")
        capsys.readouterr()
        assert (
            main(["eval", str(run.path), "--sim=pusht", "--backend=torch", "--trials=2", "--videos=0", "--format=json"])
            == 0
        )
    assert [(trial["ending"], trial["steps"]) for trial in json.loads(capsys.readouterr().out)["trials"]] == [
        ("failure", 300)
    ] * 2
