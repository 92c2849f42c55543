"""Whole runs."""

import json
from pathlib import Path

import attrs
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import registry
import trainers
from robots import UserError
from tests.helpers import column, record, sample_dataset, tiny
from trainers.errors import RunFailedError


def assert_same_curves(run, other, rtol):
    assert column(run, "step") == column(other, "step")
    for name in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(column(run, name), column(other, name), rtol=rtol)


def _entries():
    """The robots'. JAX compiles for seconds, so the quick run has one entry of each architecture there."""
    quick = ("pi05_libero", "pi0_libero_low_mem_finetune", "pi0_fast_droid")
    for name in (name for name in registry.names() if not registry.get(name).trains_language):
        yield name, "torch"
        if registry.get(name).algorithm.type == "supervised":
            yield pytest.param(name, "jax", marks=() if name in quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "backend"), list(_entries()))
def test_every_entry_trains(name, backend):
    run = trainers.train(tiny(name, "--backend", backend))
    assert run.path == Path(f"checkpoints/{name}.tiny/x").absolute()
    assert (run.status["state"], run.steps) == ("finished", [2])
    assert np.isfinite(column(run, "loss")).tolist() == [True, True]
    assert min(column(run, "grad_norm")) > 0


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
def test_a_resumed_run_ends_with_the_same_bits(entry, backend):
    straight = trainers.train(tiny(entry, "--backend", backend, "--num-train-steps=4", "--exp-name=straight"))
    trainers.train(tiny(entry, "--backend", backend))
    resumed = trainers.train(tiny(entry, "--backend", backend, "--num-train-steps=4", "--resume"))
    assert_same_curves(resumed, straight, rtol=0)
    arrays = [json.loads((run.checkpoint / "manifest.json").read_text())["arrays"] for run in (straight, resumed)]
    assert arrays[0] == arrays[1]


def test_workers_and_micro_batches_do_not_change_the_result():
    whole = trainers.train(tiny("pi05_aloha", "--num-train-steps=4", "--data.val-fraction=0.1"))
    split = attrs.evolve(whole.config, exp_name="split", num_workers=2, micro_batch_size=4)
    assert_same_curves(trainers.train(split), whole, rtol=1e-5)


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


def test_rows_are_means_over_their_interval_in_every_tracker():
    each = trainers.train(tiny("pi05_libero", "--num-train-steps=5", "--exp-name=each"))
    run = trainers.train(tiny("pi05_libero", "--num-train-steps=5", "--log-interval=3"))
    assert column(run, "step") == [3, 5]
    losses = column(each, "loss")
    assert column(run, "loss") == pytest.approx([np.mean(losses[:3]), np.mean(losses[3:])])

    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [3, 5]
    assert [event.value for event in events] == pytest.approx(column(run, "loss"))


def test_checkpoints_are_kept_at_the_period_and_at_the_end():
    run = trainers.train(tiny("pi05_libero", "--num-train-steps=7", "--save-interval=2", "--keep-period=4"))
    assert run.steps == [4, 7]


def test_resuming_drops_the_rows_beyond_the_checkpoint():
    run = trainers.train(tiny())
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 99.0}\n{"step": 4, "lo')
    trainers.train(tiny("pi05_libero", "--resume", "--num-train-steps=4"))
    assert column(run, "step") == [1, 2, 3, 4]
    assert 99.0 not in column(run, "loss")


def test_a_resume_that_changes_results_needs_a_flag_and_is_recorded():
    trainers.train(tiny())
    changed = ["--resume", "--num-train-steps=3", "--lr-schedule.peak-lr=0.01"]
    with pytest.raises(UserError, match=r"(?s)lr_schedule.peak_lr: 0.001 -> 0.01.*--allow-config-change"):
        trainers.train(tiny("pi05_libero", *changed))
    run = trainers.train(tiny("pi05_libero", *changed, "--allow-config-change"))
    launches = json.loads((run.path / "provenance.json").read_text())["launches"]
    assert [[change["path"] for change in launch["changes"]] for launch in launches] == [[], ["lr_schedule.peak_lr"]]


def test_a_dataset_may_move_between_launches_but_not_change():
    def launch(folder, steps):
        flags = ["--resume-or-start", "--data.repo-id", folder, "--num-train-steps", steps, "--micro-batch-size", steps]
        return trainers.train(tiny("pi05_lerobot", *flags))

    launch(record("here"), 1)
    assert column(launch(Path("here").rename("there"), 2), "step") == [1, 2]
    with pytest.raises(UserError, match="the content of the data"):
        launch(record("other", lengths=(5, 3, 5)), 3)


def test_a_run_is_replaced_only_on_request_and_only_after_the_checks():
    run = trainers.train(tiny("pi05_libero", "--num-train-steps=3"))
    (run.path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--resume to continue it, --overwrite"):
        trainers.train(tiny())
    with pytest.raises(UserError, match="does not exist"):
        trainers.train(tiny("pi05_libero", "--overwrite", "--weight-loader.params-path=/nowhere"))
    with pytest.raises(UserError, match="trained as another model"):
        trainers.train(tiny("pi05_libero", "--resume", "--num-train-steps=4", "--model.action-dim=16"))
    with run.locked(), pytest.raises(UserError, match="Another process"):
        trainers.train(tiny("pi05_libero", "--overwrite"))
    assert (run.steps, column(run, "step")) == ([3], [1, 2, 3])

    trainers.train(tiny("pi05_libero", "--overwrite"))
    assert (run.steps, column(run, "step"), run.config.overwrite) == ([2], [1, 2], False)
    assert (run.path / "notes.txt").read_text() == "mine"


def test_a_folder_of_openpis_is_never_overwritten():
    Path("checkpoints/pi05_libero.tiny/x/29999/params").mkdir(parents=True)
    with pytest.raises(UserError, match="not a trainbook run"):
        trainers.train(tiny("pi05_libero", "--overwrite"))


def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint():
    run = trainers.train(tiny())
    with pytest.raises(RunFailedError, match="3 steps in a row were skipped"):
        trainers.train(
            tiny(
                "pi05_libero", "--resume", "--num-train-steps=9", "--lr-schedule.peak-lr=1e30", "--allow-config-change"
            )
        )
    with pytest.raises(RunFailedError, match="were not saved"):
        trainers.train(
            tiny(
                "pi05_libero", "--resume", "--num-train-steps=3", "--lr-schedule.peak-lr=1e30", "--allow-config-change"
            )
        )
    assert (run.status["state"], run.steps) == ("failed", [2])
