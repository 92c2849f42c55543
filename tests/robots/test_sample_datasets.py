"""The reader and the statistics against what lerobot and NumPy give for public recordings."""

import json

import numpy as np
import pytest

from robots.datasets.compute import compute
from robots.transforms import Chain
from tests.helpers import open_dataset, sample_dataset

pytestmark = pytest.mark.parametrize(
    "name",
    [
        "gr1_sim_v20",
        "g1_bottle_v21",
        "g1_small_v30",
        "rebot_state_v30",
        "generated_image_v21",
        "generated_image_v30",
        "generated_multifile_v30",
    ],
)


def test_rows_equal_lerobots(name):
    root = sample_dataset(name)
    dataset, expected = open_dataset(root), np.load(root / "expected.npz")
    rows, stride = expected["row"], int(expected.get("stride", 1))

    np.testing.assert_array_equal(dataset.state[rows].astype(np.float32), expected["state"])
    np.testing.assert_array_equal(dataset.action_chunks(rows, 10).astype(np.float32), expected["action"])
    assert [dataset.task(row) for row in rows] == list(expected["task"])
    cameras = [key.removeprefix("image.") for key in expected if key.startswith("image.")]
    assert sorted(cameras) == sorted(dataset.layout.cameras.values())
    for key in cameras:
        # lerobot matches by time, and so shows the next frame where timestamps start late.
        frames = expected.get(f"video_frame.{key}", expected["frame_in_episode"])
        for row, picture in zip(rows - expected["frame_in_episode"] + frames, expected[f"image.{key}"], strict=True):
            assert np.abs(dataset.picture(key, row)[::stride, ::stride].astype(int) - picture).max() <= 3


def test_statistics_equal_numpys(name):
    root = sample_dataset(name)
    dataset, expected = open_dataset(root), json.loads((root / "expected_stats.json").read_text())
    stats = compute(dataset, Chain(), horizon=1)
    assert len(dataset) == expected["num_frames"]
    for ours, (column,) in (("state", dataset.layout.state_keys), ("actions", dataset.layout.action_keys)):
        for field, values in expected[column].items():
            np.testing.assert_allclose(getattr(stats[ours], field), values, rtol=1e-9, atol=1e-12)
