import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robots import DataError, UserError, catalog
from robots.datasets.video import write_video
from tests.helpers import edit_json, open_dataset, record

TOP = "observation.images.top"
DATA_FILE = "data/chunk-000/file-000.parquet"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def record_v2(root, lengths=(40, 6), first_episode=7, encoding="utf-8"):
    """Per-episode files, as a hand-made export has them: no indices, a drifting clock, long GOPs, CRLF."""
    root, row = Path(root), 0
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    for episode, length in enumerate(lengths, first_episode):
        rows = list(range(row, row := row + length))
        columns = {"observation.state": [[float(r), 0.0] for r in rows], "action": [r + 0.5 for r in rows]}
        columns["timestamp"] = 1.7e9 + np.cumsum(np.random.default_rng(0).uniform(0.02, 0.06, length))
        pq.write_table(pa.table(columns), root / f"data/chunk-000/episode_{episode:06d}.parquet")
        frames = [np.full((32, 48, 3), 5 * r + 20, np.uint8) for r in rows]
        write_video(root / f"videos/chunk-000/{TOP}/episode_{episode:06d}.mp4", frames, 30, keyframe_interval=16)
    info = {
        "codebase_version": "v2.1",
        "fps": 30.0,
        "total_episodes": 99,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{chunk_index:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": {
            "observation.state": {"dtype": "float64", "shape": [2], "names": {"motors": ["elbow", "gripper.pos"]}},
            "action": {"dtype": "float64", "shape": [], "names": None},
            TOP: {"dtype": "video", "shape": [3, 32, 48]},
            "observation.images.never_recorded": {"dtype": "video", "shape": [3]},
            "language_events": {"dtype": "language", "shape": [1]},
        },
    }
    (root / "meta/info.json").write_text(json.dumps(info), encoding)
    lines = [
        {"episode_index": e, "tasks": ["öffne die Tür 门"], "length": n} for e, n in enumerate(lengths, first_episode)
    ]
    (root / "meta/episodes.jsonl").write_bytes(
        "\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in lines).encode(encoding)
    )
    return root


@pytest.mark.parametrize("video", [False, True])
def test_each_row_has_its_own_numbers_picture_and_task(video):
    dataset = open_dataset(record("data", lengths=(5, 3, 4), video=video, episodes_per_file=2))
    dataset.picture(TOP, 0)
    dataset = pickle.loads(pickle.dumps(dataset))  # as a worker gets it

    for row in np.random.default_rng(0).permutation(12):
        assert dataset.state[row, 0] == row
        assert dataset.picture(TOP, row).mean() == pytest.approx(10 * row + 20, abs=2.5)
    assert [dataset.task(row) for row in (4, 5, 11)] == ["task 0", "task 1", "task 2"]
    assert dataset.action_chunks(6, 4)[:, 0].tolist() == [6.5, 7.5, 7.5, 7.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hand_made_v2_export_reads(encoding):
    dataset = open_dataset(record_v2("data", encoding=encoding))
    robot = dataset.layout.robot
    assert (len(dataset), dataset.tasks, dataset.layout.cameras) == (46, ["öffne die Tür 门"], {"base_0_rgb": TOP})
    assert [(joint.name, joint.kind) for joint in robot.state] == [("elbow", "position"), ("gripper.pos", "gripper")]
    for row in [*np.random.default_rng(0).permutation(46), *range(46)]:
        assert dataset.picture(TOP, row).mean() == pytest.approx(5 * row + 20, abs=2.4)


@pytest.mark.parametrize(
    ("recorded", "robot", "expected"),
    [
        (["wrist_image", "image"], None, ["image", "wrist_image"]),
        (
            ["a.right_wrist", "a.side", "a.left_wrist", "a.top", "a.depth"],
            None,
            ["a.top", "a.left_wrist", "a.right_wrist"],
        ),
        (["a.laptop", "a.phone"], None, ["a.laptop", "a.phone"]),
        (["a.cam_low", "a.cam_right_wrist", "a.cam_high"], catalog.ALOHA, ["a.cam_high", "a.cam_right_wrist"]),
        ([], None, []),
    ],
)
def test_cameras_are_matched_by_name(recorded, robot, expected):
    layout = open_dataset(record("data", cameras=recorded, width=14), robot=robot).layout
    assert list(layout.cameras.values()) == expected


def test_every_mismatch_with_the_robot_is_reported_with_its_flag():
    with pytest.raises(DataError) as raised:
        open_dataset(
            record("data", width=18), robot=catalog.ALOHA, cameras={"base_0_rgb": "top"}, action_keys=["actions"]
        )
    state, action, camera = raised.value.problems
    assert "is 18 wide" in state
    assert "Did you mean action?" in action
    assert f"--data.cameras.base {TOP}" in camera


def _with_nan(root):
    table = pq.read_table(root / DATA_FILE)
    values = np.array(table["action"].to_pylist())
    values[6, 1] = np.nan
    pq.write_table(table.drop(["action"]).append_column("action", pa.array(values.tolist())), root / DATA_FILE)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / DATA_FILE).unlink(), "file-000.parquet is missing"),
        (lambda root: (root / DATA_FILE).write_text(LFS_POINTER), "git lfs pull"),
        (lambda root: (root / DATA_FILE).write_text("nonsense"), "cannot be read"),
        (lambda root: pq.write_table(pq.read_table(root / DATA_FILE)[:-1], root / DATA_FILE), "Episode 2 should be 4"),
        (_with_nan, "is nan in episode 1, frame 1"),
        (lambda root: shutil.rmtree(root / "meta/episodes"), "no episodes in meta/episodes.jsonl"),
        (lambda root: edit_json(root / "meta/info.json", lambda info: info.pop("fps")), "lacks 'fps'"),
        (lambda root: edit_json(root / "meta/info.json", lambda info: info.update(codebase_version="v1.6")), "v1.6"),
    ],
)
def test_damage_is_named(damage, message):
    damage(record("data"))
    with pytest.raises(UserError, match=message):
        open_dataset("data")


def test_an_episode_without_a_length_is_not_dropped_silently():
    (record_v2("data") / "meta/episodes.jsonl").write_text('{"episode_index": 7, "length": null}')
    with pytest.raises(DataError, match="is not LeRobot's"):
        open_dataset("data")


def test_a_short_or_broken_video_is_named():
    root = record_v2("data")
    first, second = sorted(root.glob("videos/*/*/*.mp4"))
    shutil.copy(second, first)
    second.write_text(LFS_POINTER)
    dataset = open_dataset(root)
    with pytest.raises(DataError, match=r"000007\.mp4 has 6 frames"):
        dataset.picture(TOP, 20)
    with pytest.raises(DataError, match="git lfs pull"):
        dataset.picture(TOP, 41)


@pytest.mark.parametrize("spelling", ["{}.pos", "main_{}", "{}_joint"])
def test_joint_names_match_however_recorders_decorate_them(spelling):
    names = ["extra", *(spelling.format(joint.name) for joint in reversed(catalog.SO101.state))]
    assert open_dataset(record("data", width=7, names=names), robot=catalog.SO101).layout.state_picks == (
        6,
        5,
        4,
        3,
        2,
        1,
    )


def test_joints_can_be_picked_by_name_or_position():
    layout = open_dataset(record("data", names=["a", "b", "c"]), state_joints=["c", "0"]).layout
    assert ([joint.name for joint in layout.robot.state], layout.state_picks) == (["c", "a"], (2, 0))
