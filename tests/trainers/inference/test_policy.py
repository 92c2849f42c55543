"""A checkpoint as a policy in Python."""

import shutil

import attrs
import numpy as np
import pytest

import registry
import trainers
from robots import UserError
from tests.helpers import tiny, train_tokenizer
from tests.vectors import REFERENCE


def test_a_checkpoint_serves_on_its_own_on_either_backend():
    tokenizer = train_tokenizer("tokenizer.model")
    flags = ("--model.tokenizer", tokenizer, "--data.cameras.base=top", "--ema-decay=None", "--num-train-steps=3")
    run = trainers.train(tiny("pi05_aloha", *flags))
    shutil.move(run.checkpoint, "moved")
    tokenizer.unlink()
    shutil.rmtree("assets")

    rng = np.random.default_rng(0)
    pictures = rng.integers(0, 256, (2, 3, 48, 64), np.uint8)
    request, noise = (
        {"state": rng.random(14), "images": {"cam_high": pictures[0]}, "prompt": "open"},
        rng.standard_normal((50, 32)),
    )
    policy = trainers.load_policy("moved", "torch")
    actions = policy.infer(request, noise=noise)["actions"]
    assert actions.shape == (50, 14)
    np.testing.assert_allclose(
        trainers.load_policy("moved", "jax").infer(request, noise=noise)["actions"], actions, atol=1e-4
    )
    with pytest.raises(UserError, match=r"takes 1\d+ tokens with the state, and the limit is 1024"):
        policy.infer(request | {"prompt": "門" * 330})
    # It was trained without wrist cameras, so it is not shown any.
    request["images"]["cam_left_wrist"] = pictures[1]
    np.testing.assert_array_equal(policy.infer(request, noise=noise)["actions"], actions)


def test_a_checkpoint_of_openpis_serves_with_a_config():
    base = registry.get("pi05_libero")
    robot = attrs.evolve(base.data.robot, state=base.data.robot.state[:7])
    data = attrs.evolve(base.data, robot=robot, assets=registry.Assets(asset_id="demo/tiny_arm"))
    config = attrs.evolve(base, data=data, model=attrs.evolve(base.model, action_dim=9, tokenizer="builtin:bytes"))
    with pytest.raises(UserError, match=r"Pass --config .*config="):
        trainers.load_policy(REFERENCE / "pi05")
    picture = np.zeros((64, 64, 3), np.uint8)
    request = {"observation": {"state": np.zeros(7), "image": picture, "wrist_image": picture}, "prompt": "go"}
    assert trainers.load_policy(REFERENCE / "pi05", "torch", "float32", config=config).infer(request)[
        "actions"
    ].shape == (10, 7)
