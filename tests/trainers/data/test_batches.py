"""What happens before the first step: checks, statistics, batches and the choice of micro-batch."""

import json
import os
import shutil
import signal
from pathlib import Path

import attrs
import numpy as np
import pytest

import registry
import trainers
from robots import UserError
from tests.helpers import batches_of, edit_json, outline, record, tiny
from tests.vectors import REFERENCE
from trainers.backends import interface as backends
from trainers.core.batch import BatchShape, split
from trainers.core.leaves import assemble, fresh_weights
from trainers.launch.preflight import Preflight
from trainers.models import memory
from trainers.system.workers import WorkerError, Workers

LIBERO_SHAPE = BatchShape(("base_0_rgb", "left_wrist_0_rgb"), prompt_length=24, action_horizon=10)


def on_recording(*flags):
    return tiny("pi05_lerobot", "--data.repo-id=./data", *flags)


def test_all_problems_are_reported_together_and_nothing_is_written():
    record("data", width=44, task="")
    flags = ["--micro-batch-size=5", "--fsdp-devices=2", "--resume", "--model.tokenizer=/nowhere.model"]
    with pytest.raises(UserError) as raised:
        trainers.train(on_recording(*flags))
    for fix in (
        "--micro-batch-size 3",
        "--fsdp-devices 1",
        "no run to resume",
        "--model.action-dim 44",
        "--data.default-prompt",
        "nowhere.model",
    ):
        assert fix in str(raised.value)
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_a_full_size_model_starts_from_random_weights_only_on_request():
    config = registry.override(registry.get("pi05_lerobot"), ["exp_name=x", "weight_loader.params_path=None"])
    with pytest.raises(UserError, match="would start from random weights"):
        Preflight(config, fetch=False)
    with pytest.raises(UserError) as raised:  # it still lacks a dataset
        Preflight(registry.override(config, ["--weight-loader.allow-random"]), fetch=False)
    assert "random weights" not in str(raised.value)


def test_a_missing_backend_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(backends._PACKAGES, "jax", ("no_such_package",))
    with pytest.raises(UserError, match=r"pip install '\.\[jax\]'.*--backend torch"):
        trainers.train(tiny("demo", "--backend=jax"))


def test_statistics_need_no_pictures_and_no_tokenizer():
    for video in record("data", video=True).rglob("*.mp4"):
        video.write_bytes(b"")
    path = trainers.compute_norm_stats(registry.override(registry.get("pi05_lerobot"), ["data.repo_id=./data"]))
    assert path == Path("assets/pi05_lerobot/data/norm_stats.json")
    assert json.loads(path.read_text())["norm_stats"]["state"]["mean"] == [5.5] * 3


def test_our_stale_statistics_are_recomputed_and_the_users_are_kept():
    def mean(*flags):
        return Preflight(on_recording(*flags), fetch=True).ingredients.statistics.values["actions"].mean[0]

    record("data")
    assert mean("--model.action-horizon=1") == 6
    assert mean("--model.action-horizon=1", "--data.use-delta-joint-actions") == 0.5
    edit_json(
        "assets/pi05_lerobot.tiny/data/norm_stats.json", lambda file: file["norm_stats"]["actions"].update(mean=[7] * 3)
    )
    assert mean("--model.action-horizon=1") == 7


def test_borrowed_statistics_are_never_computed_and_must_fit():
    record("data", width=8)
    borrowed = ["--data.assets.assets-dir", REFERENCE / "pi05/assets"]
    with pytest.raises(UserError, match=r"trossen does not exist.*--data.statistics fresh"):
        trainers.train(on_recording(*borrowed, "--data.assets.asset-id=trossen"))
    with pytest.raises(UserError, match="describes 7 values of 'state', and the robot has 8"):
        trainers.train(on_recording(*borrowed, "--data.assets.asset-id=demo/tiny_arm"))

    shutil.rmtree("data")
    record("data", width=7)
    run = trainers.train(on_recording(*borrowed, "--data.assets.asset-id=demo/tiny_arm"))
    name = "assets/demo/tiny_arm/norm_stats.json"
    assert (run.checkpoint / name).read_bytes() == (REFERENCE / "pi05" / name).read_bytes()


def test_each_epoch_shows_every_training_row_once_and_no_held_out_episode():
    record("data", lengths=(4,) * 5)
    batches = batches_of(on_recording("--data.val-fraction=0.4", "--batch-size=8"))
    rows = [row for step in range(3) for row in batches.rows(step, range(8))]
    assert sorted(rows[:12]) == sorted(rows[12:]) == batches.training_rows.tolist()
    assert rows[:12] != rows[12:]
    assert len({row // 4 for row in rows}) == 3
    assert not {row // 4 for row in rows} & set(batches.validation_rows // 4)


def test_a_sample_depends_on_its_place_and_not_on_its_neighbours():
    batches = batches_of(tiny())
    whole = batches.training(7, range(12))
    np.testing.assert_equal(batches.training(7, range(4, 8)), split(whole, 4)[1])
    plain = batches_of(tiny("pi05_libero", "--algorithm.no-augment")).training(7, range(12))
    np.testing.assert_array_equal(plain.velocity, whole.velocity)
    assert not np.array_equal(plain.observation.prefix.images, whole.observation.prefix.images)


def test_fresh_weights_depend_on_the_seed_and_the_name_alone():
    def fresh(entry, seed):
        leaf = next(leaf for leaf in outline(tiny(entry)).leaves if leaf.name.endswith("mlp/linear"))
        return assemble(leaf, fresh_weights(seed)(leaf))

    np.testing.assert_array_equal(fresh("pi05_libero", 0), fresh("pi0_libero_low_mem_finetune", 0))
    assert not np.array_equal(fresh("pi05_libero", 0), fresh("pi05_libero", 1))
    assert not np.array_equal(*fresh("pi05_libero", 0))
    assert fresh("pi05_libero", 0).std() == pytest.approx(128**-0.5, rel=0.05)


def test_the_micro_batch_is_the_fastest_that_fits():
    def fit(gib, *, earlier=None, devices=1, has_compiler=True, **changes):
        model = attrs.evolve(outline(attrs.evolve(registry.get("pi05_libero"), **changes)), shape=LIBERO_SHAPE)
        card = backends.Device("card", gib * memory.GIB, is_accelerator=True, has_compiler=has_compiler)
        return attrs.astuple(memory.fit(model, card, devices=devices, earlier=earlier))[:2]

    assert [fit(gib) for gib in (68, 75, 139)] == [(8, True), (8, False), (32, False)]
    assert fit(75, backend="torch", has_compiler=False) == (32, True)
    assert fit(75, devices=8) == (32, True)
    assert fit(75, earlier=32) == (32, True)
    assert fit(75, micro_batch_size=64) == (64, True)
    with pytest.raises(UserError, match=r"62 of them for weights.*LoRA"):
        fit(40)


def test_a_worker_that_dies_or_raises_is_an_error():
    workers = Workers(os.kill, 1)
    with pytest.raises(WorkerError, match="TypeError"):
        workers.submit("not", "numbers").result()
    with pytest.raises(WorkerError, match="status -9"):
        workers.submit(workers._workers[0].process.pid, signal.SIGKILL).result()
    workers.close()
