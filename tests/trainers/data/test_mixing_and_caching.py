"""Several datasets, masked losses, the table of statistics, and the frame cache."""

import json
import os
import time
from pathlib import Path

import attrs
import numpy as np
import pytest

import trainers
from robots.datasets import Mixture
from robots.datasets.frame_cache import FrameCache
from robots.norm_stats import read_norm_stats
from tests.helpers import batches_of, column, open_dataset, record, tiny
from tests.vectors import REFERENCE, read_arrays
from trainers.cli import main
from trainers.data.cache_filler import CacheFiller, frame_caches
from trainers.data.order import Order

TOP = "observation.images.top"


def test_datasets_get_their_shares_and_each_goes_through_whole_epochs():
    order = Order([np.arange(100), np.arange(100, 107)], np.array([0.25, 0.75]), seed=0)
    rows = np.array([order.row(sample) for sample in range(20_000)])
    assert (rows >= 100).mean() == 0.75
    assert sorted(rows[rows < 100][2500:2600]) == list(range(100))
    assert order.row(12_345) == rows[12_345]


def test_a_mixture_trains_with_the_cameras_that_each_dataset_has():
    record("a", lengths=(4, 4))
    record("b", lengths=(2,) * 10, cameras=("front", "wrist"))
    config = tiny(
        "pi05_lerobot",
        "--data.repo-id=./a",
        "--data.extra-repo-ids=./b",
        "--data.weights=[3,1]",
        "--data.val-fraction=0.1",
        "--data.episodes=[0,1]",
    )
    run = trainers.train(config)
    stats = read_norm_stats(run.checkpoint / "assets/a/norm_stats.json")
    [first], [[second]] = (run.launches[0][key] for key in ("val_episodes", "extra_val_episodes"))
    means = (
        np.delete(np.arange(8).reshape(2, 4), first, 0).mean(),
        np.delete(np.arange(20).reshape(10, 2), second, 0).mean(),
    )
    assert stats["state"].mean[0] == pytest.approx(0.75 * means[0] + 0.25 * means[1])

    batches = batches_of(tiny("pi05_lerobot", "--exp-name=y", "--data.repo-id=./a", "--data.extra-repo-ids=./b"))
    rows, lengths = np.array(batches.rows(0, range(12))), batches.training(0, range(12)).observation.prefix.length
    assert lengths[rows >= 8].min() > lengths[rows < 8].max() + 8  # the first dataset's wrist is masked
    again = trainers.train(attrs.evolve(run.config, exp_name="again"))
    assert column(again, "loss") == column(run, "loss")


def test_padding_can_be_left_out_of_the_loss(backend):
    record("data", lengths=(3,))
    flags = ["--data.repo-id=./data", "--model.action-horizon=4"]
    assert (batches_of(tiny("pi05_lerobot", *flags)).training(0, range(3)).loss_weight == 1).all()
    batches = batches_of(
        tiny("pi05_lerobot", *flags, "--algorithm.mask-padded-steps", "--algorithm.mask-padded-dimensions")
    )
    counted = np.count_nonzero(batches.training(0, range(3)).loss_weight, axis=(1, 2))
    assert counted.tolist() == [3 * (3 - row) for row in batches.rows(0, range(3))]

    given, expected = (read_arrays("pi05/vectors.npz")[key] for key in ("in", "out"))
    mask = np.ones(given["actions"].shape, bool)
    mask[:, 3:] = mask[:, :, 7:] = False
    model = trainers.load_model(REFERENCE / "pi05", backend, "float32")
    loss = model.loss({**given, "action_mask": mask}, noise=given["noise"], time=given["time"])
    errors = np.square(expected["v_t"] - (given["noise"] - given["actions"]))[:, :3, :7]
    np.testing.assert_allclose(loss.mean(axis=1), errors.mean(axis=(1, 2)), atol=3e-4)


def test_compute_norm_stats_prints_a_table_and_plots(capsys):
    record("data", lengths=(10, 10), names=["hip", "knee", "gripper"])
    flags = ["compute-norm-stats", "--config-name", "pi05_lerobot", "--data.repo-id=./data", "--model.action-horizon=1"]
    assert main([*flags, "--data.use-delta-joint-actions", "--plot", "values.png"]) == 0
    output = capsys.readouterr().out
    assert "widened: actions hip, knee." in output
    assert ["state", "knee", "9.5", "5.766", "0", "0.19", "18.81", "19"] in [
        line.split() for line in output.splitlines()
    ]
    assert Path("values.png").read_bytes().startswith(b"\x89PNG")

    assert main([*flags, "--max-frames", "1"]) == 0
    state = json.loads(Path("assets/pi05_lerobot/data/norm_stats.json").read_text())["norm_stats"]["state"]
    assert state["mean"][0] in range(20)


def fill(caches, cap_bytes=10**9):
    filler = CacheFiller(caches, Path("cache").absolute(), cap_bytes, reserve_bytes=0)
    filler.wait()
    filler.close()
    return sorted(Path("cache").glob("*.npy"))


def cached(root):
    return frame_caches(
        tiny("pi05_lerobot", "--frame-cache-gb=1", "--frame-cache-dir=cache"), Mixture([open_dataset(root)]), 56
    )


@pytest.mark.parametrize("video", [False, True])
def test_the_cache_gives_the_pixels_of_decoding_without_decoding(video, monkeypatch):
    (cache,) = cached(record("data", video=video))
    decoded = [FrameCache(open_dataset("data"), None, 56).picture(TOP, row) for row in reversed(range(12))]
    assert len(fill([cache])) == 3
    monkeypatch.setattr("robots.datasets.Dataset.picture", None)
    np.testing.assert_array_equal([cache.picture(TOP, row) for row in reversed(range(12))], decoded)


def test_leftovers_damage_and_edits_cost_only_time():
    root = record("data", video=True, episodes_per_file=1)
    Path("cache").mkdir()
    Path("cache/123.filling.draft").write_bytes(b"of a killed run")
    files = fill(cached(root))
    assert not list(Path("cache").glob("*.draft"))
    for file in files:
        file.write_bytes(file.read_bytes()[:500])
    assert cached(root)[0].picture(TOP, 0).max() == pytest.approx(20, abs=2)

    fill(cached(root))
    first, _, last = sorted(root.rglob("*.mp4"))
    first.write_bytes(last.read_bytes())
    assert cached(root)[0].picture(TOP, 0).max() == pytest.approx(100, abs=2)


def test_the_cap_holds_and_only_files_that_no_recent_run_claims_are_evicted():
    clip = 4 * 56 * 56 * 3 + 128
    first, second = (cached(record(name, lengths=(4, 4, 4))) for name in "ab")
    kept = fill(first, cap_bytes=2 * clip)
    assert [file.stat().st_size for file in kept] == [clip, clip]
    assert fill(second, cap_bytes=2 * clip) == kept

    os.utime(kept[0], (time.time() - 10**6,) * 2)
    after = fill(second, cap_bytes=2 * clip)
    assert (len(after), kept[0] in after, kept[1] in after) == (2, False, True)


def test_two_runs_fill_one_cache():
    root = record("data", lengths=(2,) * 10)
    other = CacheFiller(cached(root), Path("cache").absolute(), 10**9, 0)
    assert len(fill(cached(root))) == 10
    other.wait()
    other.close()
    assert [cached(root)[0].picture(TOP, row).max() for row in range(20)] == list(range(20, 220, 10))


def test_a_run_is_the_same_with_a_cold_cache_a_warm_one_and_none():
    def losses(name, *flags):
        config = tiny("pi05_lerobot", "--data.repo-id=./data", "--exp-name", name, "--frame-cache-dir=cache", *flags)
        return column(trainers.train(config), "loss")

    root = record("data", video=True)
    uncached, cold = losses("none"), losses("cold", "--frame-cache-gb=1", "--num-workers=1")
    fill(cached(root))
    assert uncached == cold == losses("warm", "--frame-cache-gb=1")
