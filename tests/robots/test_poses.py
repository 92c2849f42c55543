"""Actions relative to the end effector."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import trainers
from robots import DataError, Joint, Robot
from robots.catalog import LIBERO
from robots.transforms import RelativePoses
from tests.helpers import record, tiny, train

FORMS = {
    "quaternion_wxyz": lambda turns: turns.as_quat(scalar_first=True),
    "quaternion_xyzw": lambda turns: turns.as_quat(),
    "axis_angle": lambda turns: turns.as_rotvec(),
    "6d_rows": lambda turns: turns.as_matrix()[:, :2].reshape(-1, 6),
    "6d_columns": lambda turns: turns.as_matrix().mT[:, :2].reshape(-1, 6),
}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("form", FORMS)
def test_poses_invert_and_do_not_depend_on_the_worlds_frame(form, seed):
    """Two arms with grippers, which the state has in the other order. Row 0 is the present pose."""
    rng = np.random.default_rng(seed)
    places, world, shift = rng.normal(size=(2, 6, 3)), Rotation.random(random_state=rng), rng.normal(size=3)
    turns = [Rotation.random(random_state=rng) * Rotation.from_rotvec(0.5 * rng.normal(size=(6, 3))) for _ in places]

    def sample(frame, origin):
        left, right = (
            np.hstack([frame.apply(place) + origin, FORMS[form](frame * turn), np.full((6, 1), 0.7)])
            for place, turn in zip(places, turns, strict=True)
        )
        return {"state": np.hstack([right[0], left[0]]), "actions": np.hstack([left, right])}

    here = sample(Rotation.identity(), 0)
    width = len(here["state"]) // 2
    left, right = ([Joint(f"{side}{index}") for index in range(width)] for side in "lr")
    robot = Robot(name="two", state=right + left, actions=left + right, cameras=(), control_hz=10)
    transform = RelativePoses.of(robot, form, ["l0", "r0:0"])
    relative = transform.forward(here)
    np.testing.assert_allclose(transform.forward(sample(world, shift))["actions"], relative["actions"], atol=1e-12)
    at_rest = [0, 0, 0, *FORMS[form](Rotation.identity(1))[0], 0.7]
    np.testing.assert_allclose(relative["actions"][0], at_rest * 2, atol=1e-12)
    np.testing.assert_allclose(
        relative["actions"][:, :3], turns[0][0].inv().apply(places[0] - places[0, 0]), atol=1e-12
    )

    back = transform.inverse(relative)
    np.testing.assert_allclose(back["actions"][0], here["actions"][0], atol=1e-12)
    np.testing.assert_allclose(transform.forward(back)["actions"], relative["actions"], atol=1e-12)


def test_a_turn_through_half_a_circle_does_not_jump():
    poses = np.zeros((3, 6))
    poses[:, 3] = 3.1, 3.2, 3.3
    transform, sample = RelativePoses("axis_angle", ((0, 0),)), {"state": poses[0], "actions": poses}
    np.testing.assert_allclose(transform.forward(sample)["actions"][:, 3], [0, 0.1, 0.2], atol=1e-12)
    np.testing.assert_allclose(transform.inverse(transform.forward(sample))["actions"], poses, atol=1e-12)


def test_a_policy_answers_in_the_worlds_frame(capsys):
    record("data", width=7, names=["x", "y", "z", "rx", "ry", "rz", "gripper"])
    flags = ("--data.repo-id=data", "--model.action-horizon=2", "--data.relative-poses=x")
    policy = trainers.load_policy(
        trainers.train(tiny("act_lerobot", *flags, "--data.pose-rotation=axis_angle")), "torch"
    )
    request = {camera.key: np.zeros((32, 48, 3), np.uint8) for camera in policy.robot.cameras}
    actions = policy.infer(request | {policy.robot.state_keys[0]: np.full(7, 100.0)})["actions"]
    assert np.abs(actions[:, :3] - 100).max() < 10 < np.abs(actions[:, 6] - 100).min()

    for more, said in ((["--data.pose-rotation=6d_rows"], "A pose is 9 positions"), ([], "go together")):
        assert train(*flags, *more, "--exp-name=y", entry="act_lerobot") == 2
        assert said in capsys.readouterr().err


def test_displacements_are_no_poses():
    with pytest.raises(DataError, match="relative already"):
        RelativePoses.of(LIBERO, "axis_angle", ["0"])
