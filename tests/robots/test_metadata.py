"""A dataset's rows decide. Metadata that is not needed blocks nothing, and metadata that is wrong is reported."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robots import DataError
from robots.datasets import read_metadata
from robots.datasets.audit import audit
from robots.errors import Findings
from tests.helpers import edit_json, open_dataset, record

TOP, SIDE = "observation.images.top", "observation.images.side"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def root():
    return record("data", lengths=(5, 3, 4, 2), cameras=(TOP, SIDE), video=True, episodes_per_file=2)


def edit_rows(file, change):
    rows = pq.read_table(file).to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows), file)


def assert_whole(root):
    dataset = open_dataset(root, cameras={"base_0_rgb": TOP})
    assert audit(dataset.metadata, [TOP], Findings()) == []
    assert dataset.state.tolist() == (np.arange(14)[:, None] + np.zeros(3)).tolist()
    assert dataset.picture(TOP, 9).mean() == pytest.approx(110, abs=2.5)


@pytest.mark.parametrize(
    "features",
    [
        {"contacts": {"dtype": "float32", "shape": [None, 3]}},
        {"notes": {"shape": "any"}, "more": None},
        {"action": {"dtype": "float32", "shape": [None]}},
        {"action": {"dtype": "list", "shape": [-1]}, "observation.state": {"dtype": "object"}},
        {"action": None},
    ],
)
def test_the_rows_give_each_columns_type_and_width(root, features, caplog):
    edit_json(root / "meta/info.json", lambda info: info["features"].update(features))
    assert_whole(root)
    assert "info.json" not in caplog.text


@pytest.mark.parametrize(
    "values",
    [
        {"data/file_index": 0},
        {"data/file_index": 7, "data/chunk_index": 3},
        {"data/file_index": None},
    ],
)
def test_an_episode_is_found_in_the_file_that_holds_its_rows(root, values, caplog):
    edit_rows(root / EPISODES, lambda rows: rows[2].update(values))
    assert_whole(root)
    assert "names the wrong data file for episode 2" in caplog.text


@pytest.mark.parametrize("nothing", [None, float("nan")])
def test_a_camera_without_indices_is_missed_only_if_it_is_used(root, nothing):
    edit_rows(root / EPISODES, lambda rows: rows[1].update({key: nothing for key in rows[1] if SIDE in key}))
    assert_whole(root)
    assert audit(read_metadata(root), [SIDE], findings := Findings()) == [1]
    assert f"names no video of {SIDE} for episode 1" in findings.problems[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda root: edit_rows(root / EPISODES, list.pop), "has rows of episode 3, which its meta folder does not"),
        (lambda root: edit_rows(root / EPISODES, lambda rows: rows.append(rows[0])), "lists 1 episodes twice"),
        (lambda root: edit_rows(root / EPISODES, lambda rows: rows[1].update(tasks=["wave"])), "episode 1 is 'wave'"),
        (lambda root: edit_json(root / "meta/info.json", lambda info: info.update(total_episodes=9)), "counts 9"),
        (
            lambda root: edit_json(root / "meta/info.json", lambda i: i["features"]["action"].update(shape=[4])),
            "says 4",
        ),
    ],
)
def test_metadata_that_disagrees_with_the_rows_is_reported(root, change, said, caplog):
    change(root)
    assert open_dataset(root).actions[5].tolist() == [5.5] * 3
    assert said in caplog.text


def test_metadata_that_says_two_things_is_refused(root):
    edit_rows(root / "meta/tasks.parquet", lambda rows: rows.extend([rows[0], {"task_index": 2, "task": "wave"}]))
    [contradiction] = read_metadata(root).contradictions
    assert "the index 2 for several texts: 'task 2'; 'wave'" in contradiction

    edit_rows(root / EPISODES, lambda rows: rows.append(rows[0] | {"length": 2}))
    with pytest.raises(DataError, match="describes episode 0 twice"):
        read_metadata(root)


def test_a_path_that_is_not_utf8_is_named_as_the_cause(root):
    with pytest.raises(DataError, match="is not UTF-8"):
        read_metadata(Path(shutil.move(root, os.fsdecode(b"caf\xe9"))))
