"""The real LIBERO simulator, with its cameras."""

import json
from pathlib import Path

import numpy as np
import pytest

import trainers
from robots import sim
from robots.sim.libero import Libero
from robots.suites import SUITES
from tests.helpers import column, outline, tiny
from trainers.cli import main
from trainers.core.leaves import assemble, fresh_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(any(Libero.problems()), reason="LIBERO or its GL library is missing; .ci/run installs both"),
]


def test_an_episode_depends_on_its_start_alone_and_its_pictures_are_liberos_own():
    def episode(gripper):
        world.reset(0, np.random.default_rng(0), 3)
        steps = [world.step(np.array([0.5, 0, 0, 0, 0, 0, gripper])) for _ in range(4)]
        assert steps == [sim.Transition()] * 3 + [sim.Transition(timed_out=True)]
        return world.observe()

    suites = {name: Libero(SUITES[name], sim.Rules()).instructions for name in SUITES if name.startswith("libero")}
    assert all(len(instructions) == SUITES[name].num_tasks for name, instructions in suites.items())
    assert suites["libero_130"][30:] == suites["libero_90"] + suites["libero_10"]

    world = Libero(SUITES["libero_spatial"], sim.Rules(max_steps=4, settle_steps=2))
    closed, opened, again = episode(1), episode(-1), episode(1)
    np.testing.assert_equal(again, closed)
    assert closed["observation/state"][6] < opened["observation/state"][6]
    assert closed["prompt"].startswith("pick up the black bowl between the plate and the ramekin")

    from libero.libero.envs import OffScreenRenderEnv

    (tasks, _), *_ = world._tasks
    world._world.close()
    theirs = OffScreenRenderEnv(bddl_file_name=tasks.get_task_bddl_file_path(0), camera_heights=256, camera_widths=256)
    theirs.seed(int(np.random.default_rng(0).integers(2**32)))
    theirs.reset()
    theirs.set_init_state(tasks.get_task_init_states(0)[3])
    *_, (seen, *_) = map(theirs.step, [[0] * 6 + [-1]] * 2 + [[0.5, 0, 0, 0, 0, 0, 1]] * 4)
    theirs.close()
    np.testing.assert_array_equal(seen["robot0_eef_pos"], closed["observation/state"][:3])
    # Theirs are taken one step of the physics, 2 ms, before ours.
    for ours, camera in (("image", "agentview"), ("wrist_image", "robot0_eye_in_hand")):
        assert np.abs(seen[f"{camera}_image"][::-1, ::-1] - closed[f"observation/{ours}"].astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("entry", "suite"),
    [
        ("libero_spatial_grpo_pi05", "libero_spatial"),
        pytest.param("libero_130_grpo_openvlaoft", "libero_130", marks=pytest.mark.long),
    ],
)
def test_a_tiny_policy_plays_updates_and_is_evaluated(entry, suite):
    sizes = {"episodes_per_step": 2, "group_size": 2, "parallel_episodes": 1, "eval_episodes": 1, "settle_steps": 2}
    flags = [
        f"algorithm.{name}={value}" for name, value in {**sizes, "max_episode_steps": 9, "simulator": suite}.items()
    ]
    config = tiny(entry, *flags, "--num-train-steps=1")
    run = trainers.train(config)
    assert (column(run, "success_rate"), column(run, "episode_steps"), column(run, "trained_chunks")) == (
        [0, 0],
        [9],
        [4],
    )
    assert column(run, "simulator_restarts") == [0]
    saved, fresh = trainers.read_params(run.path), fresh_weights(config.seed)
    change = {leaf: np.abs(saved[leaf.name] - assemble(leaf, fresh(leaf))).max() for leaf in outline(config).leaves}
    assert not any(size for leaf, size in change.items() if not leaf.trained)
    assert sum(size > 1e-4 for size in change.values()) >= 5  # more than the weights' decay
    assert (run.path / "rollouts.mp4").stat().st_size > 5_000


@pytest.mark.long
def test_eval_plays_every_task_of_a_suite():
    run = trainers.train(tiny())
    flags = ["--sim", "libero_goal", "--trials", "1", "--max-steps", "1", "--videos", "0", "--backend", "torch"]
    assert main(["eval", str(run.path), *flags]) == 0
    report = json.loads(Path("eval_libero_goal/results.json").read_text())
    assert (report["episodes"], report["successes"], report["simulator_restarts"]) == (10, 0, 0)
    assert report["tasks"][0]["instruction"] == "open the middle drawer of the cabinet"
