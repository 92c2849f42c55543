"""Buffers, dropout, frozen and scalar weights, precision and cameras of a user's module, in both frameworks."""

import numpy as np
import pytest

import trainers
from robots.randomness import generator
from tests.extensions.lab import FAST_RATE, refusal, train
from tests.helpers import column, needs_gpu, record, request_for

SKIP_A_STEP = """
@registry.kind("my_lab.unlucky")
class Unlucky(registry.Supervised):
    on_torch = on_jax = lambda module, batch, settings: (
        module.loss(batch).mean((1, 2)) / (batch["noise"][0, 0, 0] != settings.noise), {}
    )
    noise: float = 0.0
"""
EVERY_CAMERA = """
import torch
from flax import nnx

class Looks:
    def predict(self, batch):
        assert tuple(batch["image"]) == tuple(batch["image_mask"]) == self.slots
        seen = sum(picture[:, :1, :1, 0] * 0.0 for picture in batch["image"].values())
        return self.layer(batch["state"])[:, None] + seen

    def loss(self, batch):
        return self.predict(batch) ** 2

class OnTorch(Looks, torch.nn.Module):
    def __init__(self, config, data):
        super().__init__()
        self.slots, self.layer = tuple(data.cameras), torch.nn.Linear(3, 3)

class OnJax(Looks, nnx.Module):
    def __init__(self, config, data, rngs):
        self.slots, self.layer = tuple(data.cameras), nnx.Linear(3, 3, rngs=rngs)

@registry.kind("my_lab.looks")
class Config(registry.ModuleConfig):
    on_torch, on_jax = OnTorch, OnJax

data = registry.LeRobotData(repo_id="./four")
registry.register(registry.TrainConfig(name="looks", model=Config(action_horizon=1), data=data))
"""
PYTHONS_OWN_STATE = """
from torch_stateful import Stateful, StatefulConfig

class Annealed(Stateful):
    calls = 0

    def loss(self, batch):
        self.calls += 1
        return super().loss(batch) * self.calls

StatefulConfig.on_torch = Annealed
"""


@pytest.fixture
def entry(backend, repository):
    repository("torch_stateful.py" if backend == "torch" else "flax_stateful.py", extra=SKIP_A_STEP)
    return "stateful" if backend == "torch" else "flax_stateful"


def buffers(path):
    return {name: array for name, array in trainers.read_params(path).items() if "mean" in name or "var" in name}


def test_the_average_has_the_newest_buffers_and_only_trained_weights_move(entry):
    averaged = train(entry, "averaged", 3, *FAST_RATE, "--save-interval=1", "--keep-last=3")
    live = train(entry, "live", 3, *FAST_RATE, "--ema-decay=None")
    np.testing.assert_equal(buffers(averaged), buffers(live))
    assert len(buffers(live)) == 2

    first, last = trainers.read_params(averaged.path / "1"), trainers.read_params(averaged)
    assert [name for name in first if np.array_equal(first[name], last[name])] in (["fixed"], ["first.bias", "fixed"])
    assert (last["passes"].dtype, last["passes"].tolist(), last["gain"].shape) == (np.int32, 3, ())
    assert last["gain"] != trainers.read_params(live)["gain"]


def test_a_skipped_step_leaves_the_buffers_as_they_were(entry):
    noise = generator(42, "sample", 1, 0).standard_normal(dtype=np.float32)  # of the second step's first row
    unlucky = ("--algorithm.type=my_lab.unlucky", f"--algorithm.noise={float(noise)}")
    run = train(entry, "run", 3, *FAST_RATE, *unlucky, "--save-interval=1", "--keep-last=3")
    assert "Step 2 was skipped" in (run.path / "train.log").read_text()
    np.testing.assert_equal(trainers.read_params(run.path / "2"), trainers.read_params(run.path / "1"))
    assert trainers.read_params(run)["passes"] == 2


def test_dropout_acts_in_training_only(entry):
    def run(dropout):
        return train(entry, dropout, 1, f"--model.dropout={dropout}", "--data.val-fraction=0.1")

    without, half = run("0"), run("0.5")
    assert column(half, "val_loss")[0] == column(without, "val_loss")[0]
    assert column(half, "loss")[0] > 1.05 * column(without, "loss")[0]


def test_bfloat16_rounds_the_arithmetic_and_keeps_float32_weights(entry):
    wide, narrow = (train(entry, dtype, 3, *FAST_RATE, f"--model.dtype={dtype}") for dtype in ("float32", "bfloat16"))
    assert column(narrow, "loss") != column(wide, "loss")
    np.testing.assert_allclose(column(narrow, "loss"), column(wide, "loss"), rtol=0.02)
    types = [{name: array.dtype for name, array in trainers.read_params(run).items()} for run in (wide, narrow)]
    assert types[0] == types[1]
    policy = trainers.load_policy(narrow)
    assert policy.infer(request_for(policy.robot))["actions"].shape == (20, 6)


def test_settings_that_a_module_would_get_wrong_are_refused(entry, capsys):
    assert "Pass --micro-batch-size None" in refusal(capsys, entry, "--micro-batch-size=4")
    assert 'does not read batch["action_mask"]' in refusal(capsys, entry, "--algorithm.mask-padded-steps")


def test_four_cameras_reach_a_module_in_the_order_that_it_was_told(backend, repository):
    repository(extra=EVERY_CAMERA)
    record("four", cameras=[f"observation.images.{name}" for name in ("top", "left_wrist", "ceiling", "aisle")])
    policy = trainers.load_policy(train("looks", "run", 2, f"--backend={backend}"))
    assert len(policy.slots) == 4
    request = {
        "observation.state": np.zeros(3),
        **{own.key: np.zeros((32, 48, 3), np.uint8) for own in policy.robot.cameras},
    }
    assert policy.infer(request)["actions"].shape == (1, 3)


def test_a_resume_takes_the_whole_share_even_if_the_run_took_less(repository):
    """As when a run of two workers goes on in one process, where BatchNorm must not see two halves."""
    repository("experiments.py")
    train("conv", "run", 1, "--micro-batch-size=4")
    assert "batch 8 as 1 x 8" in (train("conv", "run", 2, "--resume").path / "train.log").read_text()


@needs_gpu
@pytest.mark.parametrize("extra", ["", PYTHONS_OWN_STATE], ids=["buffers", "python"])
def test_compiling_changes_no_result(repository, extra):
    repository("torch_stateful.py", extra=extra)
    plain, compiled = (
        train("stateful", f"as-{mode}", 6, *FAST_RATE, "--model.dropout=0", f"--model.pytorch-compile-mode={mode}")
        for mode in ("None", "default")
    )
    np.testing.assert_allclose(column(compiled, "loss"), column(plain, "loss"), rtol=1e-3)
    assert trainers.read_params(compiled)["passes"] == 6
    variances = [trainers.read_params(run)["norm.running_var"] for run in (plain, compiled)]
    np.testing.assert_allclose(*variances, rtol=1e-3)
