"""Whole runs of every robot entry, and what imitation must give."""

import json
from pathlib import Path

import attrs
import numpy as np
import pytest

import registry
import trainers
from tests.helpers import column, record, sample_dataset, slow_on_jax, tiny
from trainers.models import memory
from trainers.models.pi0.spec import FlowSpec


def assert_same_curves(run, other, rtol):
    assert column(run, "step") == column(other, "step")
    for name in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(column(run, name), column(other, name), rtol=rtol)


def _entries():
    """The robots'. JAX compiles for seconds, so the quick run has one entry of each architecture there."""
    in_ci = ("pi0_aloha", "pi0_libero_low_mem_finetune", "pi0_fast_droid", "demo")
    for name in (name for name in registry.names() if not registry.get(name).trains_language):
        yield name, "torch"
        if registry.get(name).algorithm.type == "supervised":
            marks = [pytest.mark.slow, *[pytest.mark.long] * (name not in in_ci)] * (name != "pi05_libero")
            yield pytest.param(name, "jax", marks=marks)


@pytest.mark.parametrize(("name", "backend"), list(_entries()))
def test_every_entry_trains(name, backend):
    at_once = ["--algorithm.critic-warmup-steps=0"] * (registry.get(name).algorithm.type == "ppo")
    run = trainers.train(tiny(name, "--backend", backend, *at_once))
    assert run.path == Path(f"checkpoints/{name}.tiny/x").absolute()
    assert (run.status["state"], run.steps) == ("finished", [2])
    assert np.isfinite(column(run, "loss")).tolist() == [True, True]
    assert min(column(run, "grad_norm")) > 0


@pytest.mark.slow
def test_backends_agree_and_each_resumes_the_other():
    def train(name, backend, steps, *more):
        return trainers.train(
            tiny(
                "pi05_libero",
                f"exp_name={name}",
                f"backend={backend}",
                f"num_train_steps={steps}",
                "data.val_fraction=0.2",
                "eval_interval=10",
                *more,
            )
        )

    straight = train("straight", "torch", 20)
    assert_same_curves(train("jax", "jax", 20), straight, rtol=1e-3)
    for first, second in (("jax", "torch"), ("torch", "jax")):
        train(second + "-later", first, 10)
        resumed = train(second + "-later", second, 20, "--resume")
        assert_same_curves(resumed, straight, rtol=1e-3)


@pytest.mark.parametrize("entry", ["pi05_libero", "pi0_libero_low_mem_finetune"])
@slow_on_jax
def test_a_resumed_run_ends_with_the_same_bits(entry, backend):
    straight = trainers.train(tiny(entry, "--backend", backend, "--num-train-steps=4", "--exp-name=straight"))
    trainers.train(tiny(entry, "--backend", backend))
    resumed = trainers.train(tiny(entry, "--backend", backend, "--num-train-steps=4", "--resume"))
    assert_same_curves(resumed, straight, rtol=0)
    arrays = [json.loads((run.checkpoint / "manifest.json").read_text())["arrays"] for run in (straight, resumed)]
    assert arrays[0] == arrays[1]


@pytest.mark.slow
def test_workers_and_micro_batches_do_not_change_the_result():
    whole = trainers.train(tiny("pi05_aloha", "--num-train-steps=4", "--data.val-fraction=0.1"))
    split = attrs.evolve(whole.config, exp_name="split", num_workers=2, micro_batch_size=4)
    assert_same_curves(trainers.train(split), whole, rtol=1e-5)


@slow_on_jax
def test_micro_batches_of_two_sizes_give_the_whole_batchs_result_and_stay_in_a_resumed_run(monkeypatch, backend):
    flags = ("--backend", backend, "--batch-size=14", "--data.val-fraction=0.1")
    whole = trainers.train(tiny("pi05_libero", *flags, "--num-train-steps=4", "--exp-name=whole"))
    monkeypatch.setattr(memory, "_BUSY_TOKENS", 1)
    with monkeypatch.context() as small_card:
        small_card.setattr(FlowSpec, "step_bytes", lambda _, rows, *__, **___: 1 if rows <= 5 else 2**60)
        trainers.train(tiny("pi05_libero", *flags))
    uneven = trainers.train(tiny("pi05_libero", *flags, "--num-train-steps=4", "--resume"))
    assert (uneven.path / "train.log").read_text().count("batch 14 as 2 x 5 + 1 x 4;") == 2
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(uneven, name), column(whole, name), rtol=1e-5)


@pytest.mark.slow
def test_val_loss_falls_on_a_real_recording():
    root = sample_dataset("g1_small_v30")
    run = trainers.train(
        tiny(
            "pi05_lerobot",
            "--data.repo-id",
            root,
            "--data.val-fraction=0.2",
            "--num-train-steps=150",
            "--algorithm.val-samples=48",
        )
    )
    first, last = column(run, "val_loss")
    assert last < 0.6 * first


def test_lora_moves_its_adapters_and_not_what_is_frozen():
    base = trainers.train(tiny("pi05_lerobot", "--num-train-steps=3"))
    config = tiny(
        "pi05_lerobot_lora",
        "--weight-loader.params-path",
        base.checkpoint / "params",
        "--save-interval=1",
        "--keep-period=1",
    )
    run = trainers.train(config)
    start, first, last = map(trainers.read_params, (base, run.path / "1", run.path / "2"))
    for name in last:
        frozen = name.startswith("PaliGemma/llm") and "lora" not in name
        assert np.array_equal(last[name], start[name] if frozen else first[name]) == frozen, name
    assert "fresh: the LoRA adapters (20 tensors" in (run.path / "train.log").read_text()


def test_a_dataset_without_cameras_trains(backend):
    run = trainers.train(tiny("pi05_lerobot", "--backend", backend, "--data.repo-id", record("data", cameras=())))
    actions = trainers.load_policy(run, "torch").infer({"observation.state": np.zeros(3), "prompt": "task 0"})[
        "actions"
    ]
    assert actions.shape == (50, 3)
