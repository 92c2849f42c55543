"""ACT's starting weights, its cameras and its dropout."""

import json
from pathlib import Path

import attrs
import numpy as np
import pytest
from safetensors.numpy import save_file

import registry
import trainers
from robots.catalog import ALOHA
from robots.norm_stats.files import Stats
from tests.helpers import record, request_for, slow_on_jax, tiny, train
from trainers.algorithms.supervised.objective import models_own_loss
from trainers.backends import interface as backends
from trainers.backends.interface import Objective, RunOptions
from trainers.core.leaves import fresh_weights
from trainers.data.interface import DataSpec
from trainers.models.act.spec import ACTSpec
from trainers.models.act.table import backbone_leaves, leaf_table
from trainers.models.unprompted import made_up_batch

TINY = registry.ACTConfig(action_horizon=5).tiny()
CAMERAS = {"base_0_rgb": (40, 64), "left_wrist_0_rgb": (32, 32)}


def spec_of(cameras=CAMERAS):
    return ACTSpec(config=registry.TrainConfig(name="act", model=TINY), data=DataSpec(robot=ALOHA, cameras=cameras))


def write_backbone(model):
    arrays = {leaf.name.removeprefix("backbone."): next(fresh_weights(5)(leaf)) for leaf in backbone_leaves(model)}
    save_file({name: array.astype(np.float16) for name, array in arrays.items()}, "resnet.safetensors")
    return arrays


def test_it_has_the_published_size():
    leaves = leaf_table(registry.ACTConfig(), DataSpec(robot=ALOHA, cameras={}))
    assert (len(leaves), sum(leaf.size for leaf in leaves if leaf.trained)) == (233, 51_613_582)


def test_the_backbone_trains_from_its_file_and_its_norms_stay():
    arrays = write_backbone(TINY)
    run = trainers.train(tiny("act_lerobot", "--model.backbone=resnet.safetensors", "--lr-schedule.peak-lr=1e-4"))
    trained = trainers.read_params(run)
    for name, array in arrays.items():
        change = np.abs(trained[f"backbone.{name}"] - array.astype(np.float16)).max()
        assert 0 < change < 1e-3 if array.ndim == 4 else change == 0, name
    assert "backbone_sha256" in (run.path / "provenance.json").read_text()

    Path("resnet.safetensors").unlink()
    assert (
        train(
            "--model.backbone=resnet.safetensors",
            "--exp-name=y",
            "--weight-loader.params-path",
            run.path,
            entry="act_lerobot",
        )
        == 0
    )
    assert trainers.load_policy(run).infer(request_for(run.config.data.robot))["actions"].shape == (100, 6)


@pytest.mark.parametrize(
    ("backbone", "said"),
    [("resnet.safetensors", "not a ResNet-18 of 4 channels"), ("absent/a/b", "does not exist"), (".", "safetensors")],
)
def test_a_wrong_backbone_is_refused(backbone, said, capsys):
    write_backbone(attrs.evolve(TINY, backbone_width=8))
    assert train(f"--model.backbone={backbone}", entry="act_lerobot") == 2
    assert said in capsys.readouterr().err
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize("cameras", [0, 5])
def test_it_takes_any_number_of_cameras_at_their_size(cameras):
    record("data", (5, 4, 6, 3, 5), cameras=[f"observation.images.view_{name}" for name in "abcde"[:cameras]])
    run = trainers.train(tiny("act_lerobot", "--data.repo-id=data"))
    sizes = json.loads((run.checkpoint / "assets/module.json").read_text())["cameras"]
    assert list(sizes.values()) == [[32, 48]] * cameras


def test_a_masked_camera_is_as_if_it_were_not_there():
    def actions(spec):
        network = backends.load("torch").network(spec.blueprint(RunOptions(backend="torch")), fresh_weights(0))
        return spec.loaded(network).predict(batch)

    batch = made_up_batch(spec_of().data, 5, 2)
    batch["image_mask"]["left_wrist_0_rgb"][0] = False
    difference = np.abs(actions(spec_of()) - actions(spec_of({"base_0_rgb": (40, 64)}))).max(axis=(1, 2))
    assert difference[0] < 1e-5 < 1e-3 < difference[1]


@slow_on_jax
def test_dropout_acts_in_training_alone_and_bfloat16_is_close(backend):
    def learner_of(dtype):
        blueprint = attrs.evolve(spec_of().blueprint(RunOptions(backend=backend)), dtype=dtype)
        return backends.load(backend).learner(blueprint, registry.AdamW(), None, {"params": fresh_weights(0)}, 0)

    batch = made_up_batch(spec_of().data, 5, 2) | {"noise": np.ones((2, TINY.latent), np.float32)}
    learner = learner_of("bfloat16")
    first, second = (learner.accumulate(Objective(models_own_loss), batch, 1.0).losses.tolist() for _ in range(2))
    served = learner.served.call("loss", batch)
    assert len({first[0], second[0], served[0]}) == 3
    np.testing.assert_array_equal(learner.served.call("loss", batch, seed=1), served)
    np.testing.assert_allclose(served, learner_of("float32").served.call("loss", batch), rtol=2e-2)
    assert learner.served.call("predict", batch).dtype == np.float32


def test_a_joint_that_hardly_moves_is_not_magnified():
    stats = {"state": Stats(mean=np.zeros(2), std=np.array([1e-3, 2.0]))}
    sample = spec_of({}).chain(stats).forward({"state": np.array([0.01, 1.0]), "image": {}})
    np.testing.assert_allclose(sample["state"], [1, 0.5], rtol=1e-3)
