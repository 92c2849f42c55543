"""A run's statistics, and the order and content of its batches."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import registry
import trainers
from robots import UserError
from tests.helpers import batches_of, edit_json, record, tiny
from tests.vectors import REFERENCE
from trainers.core.batch import split
from trainers.launch.preflight import Preflight


def on_recording(*flags):
    return tiny("pi05_lerobot", "--data.repo-id=./data", *flags)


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
