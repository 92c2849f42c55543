"""Every kind of model learns, resumes to the bit, and is served alike by each backend that can load it."""

import numpy as np
import pytest

import registry
import trainers
from tests.contracts.kinds import MODELS, tiny_with
from tests.helpers import column, outcome, request_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        "tag", [pytest.param(tag, marks=[pytest.mark.long] * (tag == "pi0_fast")) for tag in MODELS]
    ),
]


def test_it_learns_and_resumes_to_the_bit(tag):
    """A model that cannot imitate needs minutes of GRPO to improve, which the tests of those algorithms take."""
    config = tiny_with("model", tag, "--eval-interval=2", "--save-interval=2", "--keep-period=2")
    imitates = "imitate" in config.algorithm.needs
    longer = [
        "--num-train-steps=10",
        "--data.val-fraction=0.2",
        "--algorithm.val-samples=12",
        "--model.action-horizon=4",
    ]
    config = registry.override(config, longer if imitates else ["--num-train-steps=3"])
    straight = trainers.train(config)
    resumed = trainers.train(registry.override(config, ["--exp-name=resumed", f"--resume-from={straight.path}/2"]))
    assert outcome(resumed)["arrays"] == outcome(straight)["arrays"]
    if imitates:
        assert column(straight, "val_loss")[-1] < column(straight, "val_loss")[0]
    else:
        early, late = trainers.read_params(straight.path / "2"), trainers.read_params(straight)
        assert any((early[name] != late[name]).any() for name in early)


def test_a_policy_is_served_alike_by_its_backends(tag):
    config = tiny_with("model", tag, "--num-train-steps=1")
    if "act" not in config.model.offers:
        pytest.skip("it is no robot policy")
    run = trainers.train(config)
    policy = trainers.load_policy(run, config.backend)
    request, noise = request_for(policy.robot), np.random.default_rng(0).standard_normal((1, *policy.spec.noise_shape))
    first, *others = policy.robot.state_keys  # each of the others holds one value, as a gripper does
    request |= {first: request[first][len(others) :], **{key: np.zeros(1) for key in others}}
    (expected,) = policy.outputs([request], noise=noise)
    for backend in policy.spec.backends:
        (found,) = trainers.load_policy(run, backend).outputs([request], noise=noise)
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=f"{name} on {backend}")
    if "actions" in expected:  # a model that writes tokens has yet to learn to write any that can be decoded
        assert policy.actions_from(expected).shape == (config.model.action_horizon, len(policy.robot.actions))
