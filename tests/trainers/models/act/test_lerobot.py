"""ACT and recorded datasets beside LeRobot's own code.

The stored vectors are LeRobot 0.7.1's. With LEROBOT_PYTHON set to the Python of an environment that has LeRobot, the
slow tests ask it directly, and `--record-goldens` writes the vectors again.
"""

import json
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest

import registry
import trainers
from robots import Joint, UserError
from robots.catalog import ALOHA
from robots.randomness import generator
from tests.helpers import ROOT, ask_lerobot, edit_json, needs_lerobot, open_dataset, record, slow_on_jax, tiny
from trainers.algorithms.supervised.objective import models_own_loss
from trainers.backends import interface as backends
from trainers.backends.interface import Objective, RunOptions
from trainers.cli import main
from trainers.core.leaves import fresh_weights
from trainers.data.interface import DataSpec
from trainers.models.act.spec import ACTSpec
from trainers.models.unprompted import for_predicting, made_up_batch

VECTORS = ROOT / "tests/reference/act/vectors.npz"
FULL = registry.ACTConfig(dtype="float32", dropout=0.0)
SMALL = attrs.evolve(
    FULL,
    action_horizon=7,
    width=32,
    heads=4,
    feedforward=48,
    encoder_layers=2,
    decoder_layers=2,
    vae_layers=3,
    latent=5,
)
NAMES = {"dim_model": "width", "n_heads": "heads", "dim_feedforward": "feedforward", "latent_dim": "latent"}
NAMES |= {"chunk_size": "action_horizon", "n_action_steps": "action_horizon", "n_vae_encoder_layers": "vae_layers"}
NAMES |= {"n_encoder_layers": "encoder_layers", "n_decoder_layers": "decoder_layers"}


class Case:
    """A model in which no weight is 0 or 1, and a batch of two rows. The second ends `padding` steps early."""

    def __init__(self, model, cameras, padding, seed=0):
        data = DataSpec(robot=attrs.evolve(ALOHA, state=(*ALOHA.state, Joint("lift"))), cameras=cameras)
        self.spec = ACTSpec(config=registry.TrainConfig(name="case", model=model), data=data)
        self.weights = {leaf.name: next(iter(fresh_weights(0)(leaf))) for leaf in self.spec.leaves}
        for name, array in self.weights.items():
            array += generator(1, name).uniform(-0.2, 0.2, array.shape) * (array.ndim == 1)
        self.batch = made_up_batch(data, model.action_horizon, 2)
        self.batch["image"] = {
            slot: generator(seed, slot).integers(0, 256, (2, *size, 3), np.uint8) for slot, size in cameras.items()
        }
        self.batch["noise"] = generator(2, "latent").standard_normal((2, model.latent), np.float32)
        self.batch["action_mask"][1, model.action_horizon - padding :] = False

    def ours(self, backend):
        blueprint, state = self.spec.blueprint(RunOptions(backend=backend)), lambda leaf: [self.weights[leaf.name]]
        learner = backends.load(backend).learner(blueprint, registry.AdamW(), None, {"params": state}, 0)
        loss = np.mean(learner.accumulate(Objective(models_own_loss), self.batch, 1.0).losses.tolist())
        gradients = {leaf.name: learner.fetch("gradient", leaf, None)() for leaf in blueprint.trained}
        return gradients | {"loss": loss, "actions": learner.served.call("predict", for_predicting(self.batch))}

    def lerobots(self):
        batch, model = self.batch, self.spec.config.model
        arrays = {f"model.{name}": array for name, array in self.weights.items()}
        for slot, pictures in batch["image"].items():
            scaled = (pictures / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
            arrays[f"observation.images.{slot}"] = np.moveaxis(scaled, 3, 1).astype(np.float32)
        arrays |= {"observation.state": batch["state"], "action": batch["actions"], "noise": batch["noise"]}
        settings = json.dumps({theirs: getattr(model, ours) for theirs, ours in NAMES.items()})
        np.savez("case.npz", **arrays, action_is_pad=~batch["action_mask"][..., 0], settings=settings)
        return ask_lerobot("policy", "case.npz")


def small_case():
    """With this seed no ReLU or max-pool is within 2e-5 of a tie, which another machine's rounding could tip."""
    return Case(SMALL, {"base_0_rgb": (40, 70), "left_wrist_0_rgb": (33, 20)}, padding=3, seed=480)


def sampled(results):
    """The loss and the actions, and of each gradient its norm and 24 values from all over."""
    flat = {name: np.ravel(array) for name, array in results.items()}
    few = {name: own[np.linspace(0, len(own) - 1, 24).astype(int)] for name, own in flat.items()}
    return {name: np.append(few[name], np.linalg.norm(flat[name])) for name in flat} | {"actions": results["actions"]}


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        np.testing.assert_allclose(ours[name], wanted, rtol=0, atol=1e-4 * np.abs(wanted).max() + 1e-7, err_msg=name)


@slow_on_jax
def test_loss_gradients_and_actions_are_lerobots(backend, request):
    if request.config.getoption("--record-goldens"):
        np.savez_compressed(VECTORS, **sampled(small_case().lerobots()))
    assert_equal(sampled(small_case().ours(backend)), dict(np.load(VECTORS)))


@pytest.mark.slow
@needs_lerobot
@pytest.mark.parametrize("padding", [0, 40])
def test_they_are_at_full_size_too(backend, padding):
    """The gradient is compared as a whole. Among so many ReLUs, rounding flips some, in LeRobot's float32 too."""
    case = Case(FULL, {"base_0_rgb": (480, 640)}, padding)
    ours, theirs = case.ours(backend), case.lerobots()
    for name in ("loss", "actions"):
        np.testing.assert_allclose(ours.pop(name), theirs.pop(name), rtol=0, atol=1e-4)
    ours, theirs = (np.concatenate([own[name].ravel() for name in theirs]) for own in (ours, theirs))
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.slow
@needs_lerobot
@pytest.mark.parametrize(("simulator", "camera"), [("reach", "image"), ("aloha_transfer_cube", "cam_high")])
def test_lerobot_reads_the_same_frames_from_a_recording(simulator, camera):
    assert main(["record", simulator, "data", "--episodes=2"]) == 0
    ours, theirs, key = (
        open_dataset("data"),
        ask_lerobot("dataset", Path("data").absolute()),
        f"observation.images.{camera}",
    )
    rows = range(0, len(ours), 7)
    np.testing.assert_array_equal(theirs["observation.state"], ours.state[rows])
    np.testing.assert_array_equal(theirs["action"], ours.actions[rows])
    np.testing.assert_allclose(theirs["mean"], ours.actions.mean(axis=0, dtype=np.float64))
    assert theirs["task"].tolist() == [ours.task(row) for row in rows]
    np.testing.assert_array_equal(
        np.moveaxis(255 * theirs[key], 1, 3).round(), [ours.picture(key, row) for row in rows]
    )


def raw_request():
    pictures = np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)
    request = {"observation.images.top": pictures[0], "observation.images.arm": pictures[1]}
    np.savez("request.npz", **(request := request | {"observation.state": np.array([7, 1e-3, 2])}))
    return request


def exported(*flags):
    """A run of a small ACT with the real ResNet, and the status with which it is written to `theirs`."""
    record("data", cameras=("observation.images.top", "observation.images.arm"))
    sizes = ("--model.backbone-width=64", "--model.action-horizon=4", "--num-train-steps=1", "--batch-size=2")
    run = trainers.train(tiny("act_lerobot", "--data.repo-id=data", "--data.val-fraction=0", *sizes, *flags))
    return run, main(["convert", str(run.path), "theirs", "--to=lerobot"])


def actions_of(path, backend="torch"):
    return trainers.load_policy(path, backend).infer(raw_request())["actions"]


@pytest.mark.slow
@needs_lerobot
def test_each_side_opens_the_others_folder_and_gives_its_actions(backend):
    run, _ = exported("--model.normalization=quantile")
    np.testing.assert_allclose(actions_of(run, backend), ask_lerobot("answer", "theirs")["actions"], atol=1e-4)
    wanted = ask_lerobot("written", "lerobots")["actions"]
    np.testing.assert_allclose(actions_of("lerobots", backend), wanted, atol=1e-4)


def test_an_export_opens_by_lerobots_files_alone_and_is_a_start(capsys):
    run, _ = exported("--model.min-deviation=5")
    np.testing.assert_array_equal(actions_of("theirs"), wanted := actions_of(run))
    Path("theirs/trainbook.json").unlink()
    shutil.rmtree("theirs/assets")
    np.testing.assert_allclose(actions_of("theirs"), wanted, atol=1e-5)
    assert main(["eval", "theirs", "--data=data", "--backend=torch"]) == 0

    start = [str(run.path), "--exp-name=y", "--weight-loader.params-path=theirs"]
    assert main(["train", *start, "--model.heads=4"]) == 2
    assert "Pass --model.heads 2" in capsys.readouterr().err
    assert main(["train", *start]) == 0

    for file, change, said in (
        ("policy_preprocessor", lambda own: own["steps"][2]["config"]["norm_map"].pop("VISUAL"), "ImageNet's"),
        ("config", lambda own: own.update(pre_norm=True), "pre_norm=True"),
        ("policy_postprocessor", lambda own: own["steps"].append({"registry_name": "clip"}), "the processor clip"),
        ("config", lambda own: own.pop("input_features"), "are not LeRobot's"),
    ):
        edit_json(f"theirs/{file}.json", change)
        with pytest.raises(UserError, match=said):
            actions_of("theirs")


def test_what_lerobot_would_run_otherwise_is_not_exported(capsys):
    assert exported("--data.state-joints", "2", "1", "0", "--model.image-size=32", "--model.backbone-width=4")[1] == 2
    error = capsys.readouterr().err
    assert all(cause in error for cause in ("reordered", "resized pictures", "another width"))
    assert not Path("theirs").exists()
