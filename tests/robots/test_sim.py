import os
from pathlib import Path

import numpy as np
import pytest

from robots import sim
from robots.randomness import generator
from robots.sim import egl
from robots.sim.libero import Libero, axis_angle
from robots.sim.reach import Reach
from robots.sim.record import record_expert
from robots.suites import suite
from tests.helpers import open_dataset
from tests.vectors import assert_matches, case


def success_rate(act):
    world, successes = Reach(suite("reach"), sim.Rules()), 0
    for episode in range(150):
        world.reset(episode % world.suite.num_tasks, generator(0, "test", episode))
        while (outcome := world.step(act(world)).ending) is None:
            pass
        successes += outcome == "success"
    return successes / 150


def towards_colour(world, colour):
    picture = world.observe()["image"].astype(int)
    rows, columns = np.nonzero(2 * picture[..., colour] - picture.sum(axis=-1) > 100)
    return np.array([columns.mean() + 0.5 - 28, 28 - rows.mean() - 0.5]) / 28


def test_the_expert_always_succeeds():
    assert success_rate(lambda world: world.expert_action()) == 1


def test_the_camera_and_the_instruction_are_enough_and_both_are_needed():
    def obedient(world):
        return towards_colour(world, ["red", "green", "blue"].index(world.observe()["prompt"].split()[-1]))

    rng = np.random.default_rng(0)
    assert success_rate(obedient) == 1
    assert success_rate(lambda world: towards_colour(world, 0)) < 0.45
    assert success_rate(lambda world: rng.uniform(-1, 1, 2)) < 0.25


def test_the_recording_is_a_lerobot_dataset_of_the_robot():
    world = Reach(suite("reach"), sim.Rules())
    record_expert(world, Path("data"), episodes=20)
    dataset = open_dataset("data", robot=world.suite.robot)
    assert len(dataset.metadata.episodes) == 20
    assert sorted(dataset.tasks) == ["go to blue", "go to green", "go to red"]
    assert dataset.picture(dataset.layout.cameras["base_0_rgb"], 3).shape == (56, 56, 3)


def test_quaternions():
    given = case("quat")
    assert_matches(np.stack([axis_angle(quaternion) for quaternion in given["xyzw"]]), given["rlinf"])


@pytest.mark.parametrize(
    ("visible", "ordinals", "chosen"),
    [("3", [None, 0, None], "1"), ("MIG-5d3f1a2b", [None], "0"), ("2,5", [], "2")],
)
def test_a_simulator_renders_on_the_gpu_of_its_process(visible, ordinals, chosen, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible})
    monkeypatch.setattr(egl, "_cuda_ordinals", lambda: ordinals)
    with egl.on_own_gpu():
        assert os.environ == {"MUJOCO_EGL_DEVICE_ID": chosen}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize(("version", "doubts"), [("3.3.2", 0), ("3.3.3", 1), ("3.10.0", 1)])
def test_a_mujoco_that_renders_too_dark_is_named(version, doubts, monkeypatch):
    monkeypatch.setattr(Libero, "versions", lambda: {"mujoco": version})
    assert len(list(Libero.doubts())) == doubts
