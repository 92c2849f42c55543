"""Joints and cameras are matched by what their names mean, however they are spelled and ordered."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

from robots import SLOTS, Camera, DataError, Joint, Robot, catalog, deltas, meanings, transforms
from robots.datasets import Metadata, resolve_layout
from robots.datasets.metadata import Feature

SPELLINGS = (
    "{side}_{joint}",
    "{side}_{joint}.pos",
    "main_{side}_{joint}",
    "{joint}_{side}_joint",
    "{Side}{Joint}",
    "{side}_arm.{joint}.position",
    "{s}_{joint}",
)
ALOHA = [joint.name for joint in catalog.ALOHA.state]
RIGHT_FIRST = ALOHA[7:] + ALOHA[:7]


def spelled(name, spelling):
    side, _, joint = name.partition("_")
    return spelling.format(side=side, s=side[0], joint=joint, Side=side.title(), Joint=joint.title().replace("_", ""))


def described(state=("a",), action=None, cameras=(), depth=()):
    columns = {"observation.state": state, "action": action or state}
    features = {key: Feature("float32", (len(names),), tuple(names)) for key, names in columns.items()}
    features |= {key: Feature("image", (8, 8, 3), None, is_depth=key in depth) for key in cameras}
    return Metadata(Path("data"), 50.0, None, features, [], {})


def shuffled(rng, names, extras=()):
    """What each column means, and what a recorder calls it."""
    spelling, meant = rng.choice(SPELLINGS), rng.sample([*names, *extras], len(names) + len(extras))
    return meant, [spelled(name, spelling) if name in names else name for name in meant]


@pytest.mark.parametrize("seed", range(40))
def test_a_delta_subtracts_the_same_joint_in_any_order_and_spelling(seed):
    rng, rates = random.Random(seed), ["x.vel", "left_wheel", "base_angular_z"]
    extras = [f"{name}.{what}" for name in ALOHA for what in ("vel", "torque")] + ["lift.pos", *rates]
    state, state_names = shuffled(rng, ALOHA, rng.sample(extras, rng.randrange(12)))
    actions, action_names = shuffled(rng, rng.sample(ALOHA, rng.randint(3, 14)), rng.sample(rates, rng.randrange(3)))
    robot = resolve_layout(described(state_names, action_names)).robot
    chain = transforms.action_space(robot, adapt_to_pi=True, delta=True, delta_from=deltas.by_meaning(robot))

    value = {name: rng.uniform(1, 9) for name in (*state, *actions)}
    sample = {
        "state": np.array([value[name] for name in state]),
        "actions": np.array([[value[name] for name in actions]]),
    }
    expected = [0 if name in ALOHA and "gripper" not in name else value[name] for name in actions]
    assert chain.forward(sample)["actions"].tolist() == [expected]
    np.testing.assert_allclose(chain.inverse(chain.forward(sample))["actions"], sample["actions"])


@pytest.mark.parametrize("seed", range(40))
def test_a_named_robot_gets_each_of_its_joints_from_shuffled_renamed_and_extra_columns(seed):
    rng, extras = random.Random(seed), ["left_elbow_shadow", "right_waist.vel", "left_gripper.effort", "x.vel"]
    (state, state_names), (actions, action_names) = (
        shuffled(rng, ALOHA, rng.sample(extras, rng.choice([0, 0, 2, 4]))) for _ in range(2)
    )
    layout = resolve_layout(described(state_names, action_names), catalog.ALOHA)
    assert [state[index] for index in layout.state_picks] == [actions[index] for index in layout.action_picks] == ALOHA


def test_the_arms_go_by_name_unless_openpis_converter_has_mislabelled_them(caplog):
    swap = (*range(7, 14), *range(7))
    layout = resolve_layout(described(RIGHT_FIRST, ALOHA), catalog.ALOHA)
    assert (layout.state_picks, layout.action_picks, layout.is_reordered) == (swap, None, True)
    assert "converter" not in caplog.text

    converted = described(RIGHT_FIRST)
    assert resolve_layout(converted, catalog.ALOHA).state_picks is None
    assert caplog.text.count("converter") == 1
    assert [joint.name for joint in resolve_layout(converted).robot.actions] == ALOHA
    assert resolve_layout(converted, catalog.ALOHA, joints_by_name=True).action_picks == swap


def test_a_gripper_in_the_place_of_another_joint_is_named(caplog):
    resolve_layout(described(["gripper", *(f"q{number}" for number in range(6))]), catalog.UR5E)
    assert "value 0, named gripper, is taken as shoulder_pan" in caplog.text


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("theta.vel", "velocity"),
        ("rightWheel", "velocity"),
        ("action.delta_joints.2", "velocity"),
        ("elbow.torque", "effort"),
        ("Jaw", "gripper"),
        ("linear_rail.pos", "position"),
        ("level", "position"),
    ],
)
def test_a_name_tells_its_kind(name, kind):
    assert meanings.kind_of(name) == kind


@pytest.mark.parametrize(
    ("state", "actions", "pairs", "said"),
    [
        (["hip", "knee", "gripper"], ["x", "y", "z"], ("hip", "knee", "none"), "so they go by place"),
        (["knee", "hip"], ["hip", "lift", "claw"], ("hip", "none", "none"), "no position for the actions lift"),
        (["motor_0", "motor_1"], ["motor_0", "motor_1"], None, "No action is named as a gripper"),
    ],
)
def test_what_names_cannot_tell_is_said(state, actions, pairs, said, caplog):
    assert deltas.by_meaning(resolve_layout(described(state, actions)).robot) == pairs
    assert said in caplog.text


def test_joints_that_are_counted_from_0_and_from_1_are_not_paired_by_number():
    robot = resolve_layout(described(["joint_0", "joint_1", "joint_2"], ["joint_1", "joint_2", "joint_3"])).robot
    with pytest.raises(DataError, match="numbered differently"):
        deltas.by_meaning(robot)
    assert deltas.stated(robot, ["joint_0", "1", "none"]) == (0, 1, None)
    with pytest.raises(DataError, match="Did you mean joint_"):
        deltas.stated(robot, ["joint_0", "1", "joint2"])


def test_a_declared_robot_is_paired_by_name_and_the_catalogs_stay_as_openpi_has_them():
    joints = [Joint("hip"), Joint("knee")]
    robot = Robot(name="leg", state=joints[::-1], actions=joints, cameras=(), control_hz=10)
    assert deltas.by_meaning(robot) == ("hip", "knee")
    assert [deltas.by_meaning(catalog.get(name)) for name in ("aloha", "aloha_mobile", "libero", "arx")] == [None] * 4


@pytest.mark.parametrize("seed", range(60))
def test_each_slot_gets_colour_of_its_own_side(seed):
    rng = random.Random(seed)
    wrist = rng.choice(["cam_{side}_wrist", "wrist_{side}", "hand_{s}", "{Side}WristCam", "{side}_gripper"])
    sides = {
        slot: wrist.format(side=side, s=side[0], Side=side.title())
        for slot, side in zip(SLOTS[1:], ("left", "right"), strict=True)
    }
    places = {SLOTS[0]: rng.choice(["cam_high", "head", "front"])} | dict(
        rng.sample([*sides.items()], rng.randint(1, 2))
    )
    others = rng.sample(["observation.depth.{}", "images.{}_depth", "images.seg.{}", "images.ir.{}", "z.{}"], 3)
    keys = [form.format(place) for form, place in itertools.product(["images.{}", *others], places.values())]
    metadata = described(ALOHA, None, rng.sample(keys, len(keys)), depth=[key for key in keys if key[0] == "z"])
    layout = resolve_layout(metadata, rng.choice([None, catalog.ALOHA]))
    assert layout.cameras == {slot: f"images.{place}" for slot, place in places.items()}


def test_a_wrist_camera_crosses_only_to_a_robots_one_wrist():
    joints = [joint.name for joint in catalog.SO101.state]
    assert (
        resolve_layout(described(joints, None, ["top", "right_wrist"]), catalog.SO101).cameras[SLOTS[1]]
        == "right_wrist"
    )
    assert [*resolve_layout(described(cameras=["top", "left_wrist", "left_wrist_2"])).cameras] == [*SLOTS[:2]]


def test_a_robot_keeps_the_cameras_that_it_names():
    cameras = Camera("right_wrist", SLOTS[1]), Camera(SLOTS[2], SLOTS[2], required=False)
    robot = Robot(name="stored", state=[Joint("a")], actions=[Joint("a")], cameras=cameras, control_hz=50)
    found = resolve_layout(described(cameras=["left_wrist", "right_wrist"]), robot).cameras
    assert found == {SLOTS[1]: "right_wrist", SLOTS[2]: "left_wrist"}


def test_cameras_that_are_guessed_or_left_out_are_named(caplog):
    resolve_layout(described(cameras=["top", "phone"]))
    assert "phone does not say that it is on a wrist" in caplog.text
    resolve_layout(described(cameras=["top", "wrist_r"]), cameras={SLOTS[0]: "top"})
    assert "pass --data.cameras.right-wrist wrist_r" in caplog.text
