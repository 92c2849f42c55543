"""What a run makes of its recordings: joints, cameras, depth and damaged pictures."""

import io
import json
from pathlib import Path

import attrs
import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import registry
import trainers
from robots import UserError, deltas, meanings
from robots.datasets.writer import Recording, write_dataset
from tests.helpers import batches_of, outcome, record, request_for, tiny
from trainers.data import recordings
from trainers.errors import RunFailedError
from trainers.launch.preflight import Preflight

DELTAS = "--data.use-delta-joint-actions"
VALUES = {"hip": 10.0, "knee": 20.0, "gripper": 30.0, "x.vel": 40.0}


def record_joints(root, state, actions, cameras=("top",)):
    """Each joint stays near its value in `VALUES`."""
    rng, names = np.random.default_rng(0), {"observation.state": state, "action": actions}
    numbers = {key: [VALUES[name] for name in own] + rng.normal(0, 0.1, (12, len(own))) for key, own in names.items()}
    pictures = {key: rng.integers(0, 256, (12, 16, 16, 3), np.uint8) for key in cameras}
    write_dataset(Path(root), [Recording("stand", numbers, pictures)], fps=10, robot_type="leg", names=names)
    return f"./{root}"


def test_every_dataset_of_a_mixture_is_matched_by_meaning():
    first = record_joints("a", ["hip", "knee"], ["hip", "knee"], ["front", "hand_right"])
    second = record_joints("b", ["knee", "hip"], ["hip", "knee"], ["wrist_r", "depth_left_wrist", "wrist_l", "top"])
    config = tiny("pi05_lerobot", "--data.repo-id", first, "--data.extra-repo-ids", second)
    data = recordings.open_or_raise(config)
    assert [dataset.state.mean(axis=0).round().tolist() for dataset in data.datasets] == [[10, 20]] * 2
    assert [list(dataset.cameras.values()) for dataset in data.datasets] == [
        ["front", "hand_right"],
        ["top", "wrist_l", "wrist_r"],
    ]
    assert list(data.datasets[0].cameras) == ["base_0_rgb", "right_wrist_0_rgb"]
    assert recordings.written_out(config, data).data.joints_by_name


def test_a_served_delta_is_added_to_the_joint_that_it_was_taken_from():
    data = record_joints("data", ["gripper", "knee", "x.vel", "hip"], ["hip", "knee", "gripper", "x.vel"])
    run = trainers.train(tiny("pi05_lerobot", "--data.repo-id", data, DELTAS, "--num-train-steps=1"))
    assert run.config.data.delta_from == ("hip", "knee", "none", "none")
    policy = trainers.load_policy(run, "torch")
    actions = policy.infer(request_for(policy.robot) | {"observation.state": np.array([0, 200, 0, 100])})["actions"]
    np.testing.assert_allclose(actions.mean(axis=0), [100, 200, 30, 40], atol=2)


def test_a_run_that_began_with_other_matches_resumes_as_it_began(monkeypatch):
    data = record_joints("data", ["knee", "hip", "x.vel"], ["hip", "knee", "x.vel"], ["top", "right_wrist"])
    config = tiny("pi05_lerobot", "--data.repo-id", data, DELTAS, "--model.action-horizon=2")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(deltas, "by_meaning", lambda robot: None)
        earlier_release.setattr(meanings, "kind_of", lambda name: "position")
        earlier_release.setattr(meanings, "side", lambda name: None)
        straight = trainers.train(attrs.evolve(config, exp_name="straight"))
        trainers.train(attrs.evolve(config, num_train_steps=1))
    assert straight.config.data.cameras.left_wrist == "right_wrist"
    assert outcome(trainers.train(attrs.evolve(config, resume=True)))["arrays"] == outcome(straight)["arrays"]


def test_an_alohas_wrist_cameras_are_used_without_a_flag():
    cameras = [f"observation.images.cam_{place}" for place in ("right_wrist", "low", "left_wrist", "high")]
    record("data", cameras=cameras, width=14)
    [dataset] = recordings.open_or_raise(tiny("pi05_aloha", "--data.repo-id=./data")).datasets
    assert list(dataset.cameras.values()) == [cameras[3], cameras[2], cameras[0]]


def replace_pictures(content, rows):
    file = Path("data/data/chunk-000/file-000.parquet")
    table = pq.read_table(file).to_pylist()
    for row in rows:
        table[row]["observation.images.top"]["bytes"] = content
    pq.write_table(pa.Table.from_pylist(table), file)


def deep_tiff():
    record("data")
    Image.fromarray(np.linspace(0.3, 2, 64, dtype=np.float32).reshape(8, 8)).save(content := io.BytesIO(), "TIFF")
    replace_pictures(content.getvalue(), range(12))


def deep_video():
    [file] = record("data", video=True).rglob("*.mp4")
    with av.open(str(file), "w", format="nut") as container:
        stream = container.add_stream("ffv1", rate=10, width=8, height=8, pix_fmt="gray16le")
        for _ in range(12):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((8, 8), 900, np.uint16), "gray16le")))
        container.mux(stream.encode())


@pytest.mark.parametrize("make", [deep_tiff, deep_video])
def test_depth_that_would_lose_its_range_is_refused(make):
    make()
    with pytest.raises(UserError, match="is a depth map of more than 8 bits"):
        Preflight(tiny("pi05_lerobot", "--data.repo-id=./data"), fetch=False)


def test_a_damaged_picture_is_replaced_alike_in_any_share_of_the_batch():
    record("data")
    replace_pictures(b"\x89PNG\r\n\x1a\n but no more", [6])
    batches = batches_of(tiny("pi05_lerobot", "--data.repo-id=./data"))
    (whole, damage), place = batches.training_with_damage(0, range(12)), batches.rows(0, range(12)).index(6)
    assert list(damage) == [6]
    alone = batches.training(0, range(place, place + 1))
    np.testing.assert_array_equal(alone.observation.prefix.images[0], whole.observation.prefix.images[place])


def test_a_video_that_is_damaged_in_the_middle_costs_its_frames_and_fails_the_run_only_past_a_share():
    [file] = record("data", lengths=(8, 8, 8), video=True).rglob("*.mp4")
    with av.open(str(file)) as container:
        packet = [packet for packet in container.demux() if packet.size and packet.is_keyframe][5]
    with file.open("r+b") as content:
        content.seek(packet.pos)
        content.write(b"\xff" * packet.size)

    config = tiny("pi05_lerobot", "--data.repo-id=./data", "--model.action-horizon=2", "--frame-cache-gb=1")
    with pytest.raises(RunFailedError, match=r"of 24 frames have a damaged picture, which is over 5%.*file-000\.mp4"):
        trainers.train(config)
    run = trainers.train(registry.override(config, ["--resume-or-start", "--data.max-damaged-fraction=0.2"]))
    assert run.steps[-1] == 2
    assert "Skipping episode 0, frame 5, and taking another sample" in (run.path / "train.log").read_text()


def test_a_name_does_not_decide_how_much_of_the_expert_is_recorded():
    demo = registry.get("demo")
    assert registry.from_json(registry.to_json(attrs.evolve(demo, name="mine.tiny"))).data == demo.data
    assert attrs.evolve(registry.tiny(demo), name="mine").data.expert_episodes == 40

    stored = json.loads(registry.to_json(registry.tiny(demo)))
    del stored["data"]["expert_episodes"]  # as release 0.1.0 wrote it
    assert registry.from_dict(stored) == registry.tiny(demo)
    config = registry.override(attrs.evolve(demo, name="mine.tiny"), ["--data.expert-episodes=3"])
    assert len(recordings.open_or_raise(config).datasets[0].indices) == 3
