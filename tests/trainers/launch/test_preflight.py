"""Every problem of a config and its recording, before the first step."""

import json
import re
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest

import registry
import trainers
from robots import UserError, catalog
from robots.datasets.video import write_video
from robots.datasets.writer import Recording, write_dataset
from tests.helpers import SAMPLES, batches_of, column, edit_json, outline, record, sample_dataset, tiny
from tests.vectors import REFERENCE
from trainers.algorithms import checks
from trainers.backends import interface as backends
from trainers.cli import main
from trainers.launch.preflight import Preflight
from trainers.models import memory
from trainers.system import host

ARM = [
    "waist",
    "shoulder",
    "shoulder_shadow",
    "elbow",
    "elbow_shadow",
    "forearm_roll",
    "wrist_angle",
    "wrist_rotate",
    "gripper",
]
MOTORS = [f"{side}_{name}" for side in ("left", "right") for name in ARM]
JOINTS = [name for name in MOTORS if "shadow" not in name]
CAMERAS = [f"observation.images.{name}" for name in ("cam_low", "cam_left_wrist", "cam_right_wrist")]
QUICK = ["--tiny", "--backend=torch", "--no-wandb-enabled", "--num-workers=0", "--num-train-steps=2", "--exp-name=x"]


def record_aloha(root, names):
    """The same motion, saved with the given motors."""
    rng, columns = np.random.default_rng(0), [MOTORS.index(name) for name in names]
    recordings = [
        Recording(
            "uncap the pen",
            {key: rng.random((20, 18))[:, columns] for key in ("observation.state", "action")},
            {key: rng.integers(0, 256, (20, 32, 32, 3), np.uint8) for key in CAMERAS},
        )
        for _ in range(3)
    ]
    named = dict.fromkeys(("observation.state", "action"), names)
    write_dataset(Path(root), recordings, fps=50, robot_type="aloha", names=named, video=True, episodes_per_file=1)
    return Path(root)


def train(capsys, *args):
    status = main(["train", *map(str, args)])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def test_one_run_reports_all_problems_and_their_fixes_give_the_narrow_recordings_inputs(capsys):
    wide = record_aloha("wide", MOTORS)
    video, table = wide / f"videos/{CAMERAS[0]}/chunk-000/file-001.mp4", wide / "data/chunk-000/file-002.parquet"
    sound = {file: file.read_bytes() for file in (video, table)}
    video.write_bytes(sound[video][:-900])
    table.unlink()

    before = sorted(Path().rglob("*"))
    status, output = train(capsys, "pi0_aloha_pen_uncap", *QUICK, "--data.repo-id=./wide")
    assert (status, sorted(Path().rglob("*"))) == (2, before)
    for part in (
        "3 problems",
        "is 18 wide",
        "left_shoulder_shadow",
        "cam_high",
        "file-001.mp4",
        "file-002.parquet is missing",
    ):
        assert part in output, output
    fix = re.search(r"--data.cameras.base \S+", output)[0].split()

    for file, content in sound.items():
        file.write_bytes(content)
    assert train(capsys, "pi0_aloha_pen_uncap", *QUICK, "--data.repo-id=./wide", *fix)[0] == 0
    roots = (wide, record_aloha("narrow", JOINTS))
    np.testing.assert_equal(
        *(
            batches_of(tiny("pi0_aloha_pen_uncap", "--exp-name=y", "--data.repo-id", root, *fix)).training(0, range(12))
            for root in roots
        )
    )


def test_broken_files_and_a_wrong_camera_do_not_hide_the_other_problems():
    (record("data", width=40, task="", episodes_per_file=1) / "data/chunk-000/file-000.parquet").unlink()
    with pytest.raises(UserError) as raised:
        Preflight(tiny("pi05_lerobot", "--data.repo-id=./data", "--data.cameras.base=front"), fetch=False)
    fixes = ("--data.cameras.base", "--data.exclude-episodes 0", "--model.action-dim 40", "--data.default-prompt")
    assert all(fix in problem for fix, problem in zip(fixes, raised.value.problems, strict=True))


def test_the_suggested_exclusion_trains_without_a_repair(capsys):
    (record("data", episodes_per_file=1) / "data/chunk-000/file-001.parquet").unlink()
    fix = re.search(r"--data.exclude-episodes .*", train(capsys, "pi05_lerobot", *QUICK, "--data.repo-id=./data")[1])[0]
    status, output = train(capsys, "pi05_lerobot", *QUICK, "--data.repo-id=./data", *fix.split())
    assert status == 0
    assert "9 frames to train on" in output


@pytest.mark.parametrize("name", catalog.names())
def test_every_robot_trains_from_its_declaration_alone(name):
    robot = catalog.get(name)
    batch = batches_of(tiny("pi05_lerobot", "--data.robot", name, "--data.use-delta-joint-actions")).training(
        0, range(2)
    )
    assert batch.observation.prefix.images.shape[1] == sum(bool(camera.slot) for camera in robot.cameras)
    assert np.count_nonzero(batch.observation.state[0]) == len(robot.state)


def test_the_pre_training_robots_are_listed(capsys):
    assert main(["list", "--robots", "--format=json"]) == 0
    listed = {
        robot["asset_id"]: (robot["control_hz"], len(robot["state"]), len(robot["actions"]))
        for robot in json.loads(capsys.readouterr().out)
        if robot["asset_id"]
    }
    two_arms, mobile = (50, 14, 14), (50, 14, 16)
    assert listed == {
        "trossen": two_arms,
        "arx": two_arms,
        "trossen_mobile": mobile,
        "arx_mobile": mobile,
        "fibocom_mobile": mobile,
        "droid": (15, 8, 8),
        "franka": (20, 8, 8),
        "ur5e": (20, 7, 7),
        "ur5e_dual": (20, 14, 14),
    }


def test_a_video_is_measured_against_its_episode(capsys):
    short, long, _ = sorted(record("data", video=True, episodes_per_file=1).rglob("*.mp4"))
    write_video(short, np.zeros((4, 32, 48, 3), np.uint8), 10)
    long.write_text("version https://git-lfs.github.com/spec/v1")
    _, output = train(capsys, "pi05_lerobot", *QUICK, "--data.repo-id=./data", "--dry-run")
    assert "has 4 frames for episode 0, which has 5 rows" in output
    assert "file-001.mp4 is a Git LFS pointer" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.max-token-len=20"], "pass --model.max-token-len 43"),
        (["--weight-loader.params-path=/path/to/weights"], "weight_loader.params_path is still the placeholder"),
        (["--data.episodes", "9"], "has no episode 9"),
        (["--data.weights", "1", "2"], "1 datasets and 2 weights"),
        (["--data.statistics=borrowed"], "nothing to borrow statistics from"),
    ],
)
def test_a_mistake_is_one_problem(flags, message):
    record("data")
    with pytest.raises(UserError, match=message) as raised:
        Preflight(tiny("pi05_lerobot", "--data.repo-id=./data", *flags), fetch=False)
    assert len(raised.value.problems) == 1


def test_another_rate_is_a_warning(capsys):
    status, output = train(
        capsys, "pi05_lerobot", *QUICK, "--data.robot=so101", "--data.repo-id", record("data", width=6), "--dry-run"
    )
    assert status == 0
    assert "recorded at 10 Hz, and so101 is controlled at 30 Hz" in output


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_containers_memory_limit_counts(monkeypatch, line, file):
    Path("cgroup").write_text(line)
    Path(file).parent.mkdir()
    monkeypatch.setattr(host, "OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(host, "CGROUP_ROOT", Path())
    Path(file).write_text("max")
    Preflight(tiny(), fetch=False)
    Path(file).write_text(str(2**31))
    with pytest.raises(UserError, match="GiB of host memory"):
        Preflight(attrs.evolve(registry.get("pi05_libero"), exp_name="x"), fetch=False)


def test_the_disk_must_hold_the_next_checkpoint_beside_the_last(monkeypatch):
    config = attrs.evolve(registry.get("pi05_libero"), exp_name="x")
    usage, each = shutil.disk_usage("."), memory.checkpoint_bytes(outline(config))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=60 * 10**9))
    assert "53.7 GB, the run needs room for 2" in next(checks.room(config, each, validates=False))
    assert not list(checks.room(attrs.evolve(config, num_train_steps=12), each, validates=False))


def test_borrowed_statistics_are_compared_with_the_data_and_one_field_switches_to_fresh_ones(capsys):
    root = record("data", width=7, names=list("abcdefg"))
    shutil.copytree(REFERENCE / "pi05/assets", "theirs")
    wide = {"q01": [0, 0, 0, 0, 0, 0, 0], "q99": [12, 12, 1, 12, 12, 12, 12]}
    edit_json(
        "theirs/demo/tiny_arm/norm_stats.json",
        lambda file: [stats.update(wide) for stats in file["norm_stats"].values()],
    )
    flags = [
        "pi05_lerobot",
        *QUICK,
        "--data.repo-id",
        root,
        "--data.assets.assets-dir=./theirs",
        "--data.assets.asset-id=demo/tiny_arm",
    ]

    _, output = train(capsys, *flags)
    assert "in state c; actions c." in output
    assert "Statistics (borrowed): theirs/demo/tiny_arm/norm_stats.json" in output
    _, output = train(capsys, *flags, "--data.statistics=fresh", "--overwrite")
    assert "Statistics (fresh): assets/pi05_lerobot.tiny/data/norm_stats.json" in output
    assert "far outside" not in output


def test_statistics_can_be_borrowed_from_the_starting_weights():
    base = trainers.train(tiny("pi05_lerobot", "--data.robot=ur5e", "--data.assets.asset-id=ur5e"))
    config = tiny(
        "pi05_lerobot",
        "--data.robot=ur5e",
        "--data.statistics=borrowed",
        "--exp-name=y",
        "--weight-loader.params-path",
        base.checkpoint / "params",
    )
    assert Preflight(config, fetch=True).ingredients.statistics.file == base.checkpoint / "assets/ur5e/norm_stats.json"


@pytest.mark.parametrize(
    "name",
    [
        "gr1_sim_v20",
        "g1_bottle_v21",
        "rebot_state_v30",
        "generated_image_v21",
        "generated_image_v30",
        "generated_multifile_v30",
    ],
)
def test_each_sample_recording_trains_or_is_told_its_one_flag(capsys, name):
    flags = ["pi05_lerobot", *QUICK, "--data.repo-id", sample_dataset(name)]
    status, output = train(capsys, *flags)
    if name == "gr1_sim_v20":
        assert (status, output.strip().endswith("Pass --model.action-dim 44.")) == (2, True)
        status, _ = train(capsys, *flags, "--model.action-dim=44")
    assert status == 0
    assert max(column(trainers.Run("checkpoints/pi05_lerobot.tiny/x"), "loss")) < 5


def test_each_sample_info_file_is_understood_or_refused_with_its_cause(capsys):
    sample_dataset("g1_small_v30")
    problems = {}
    for file in (SAMPLES.parent / "info").glob("*.json"):
        Path(file.stem, "meta").mkdir(parents=True)
        shutil.copy(file, Path(file.stem, "meta/info.json"))
        with pytest.raises(UserError, match="has no episodes") as raised:  # only info.json is there
            Preflight(tiny("pi05_lerobot", f"--data.repo-id=./{file.stem}"), fetch=False)
        problems[file.stem] = "\n".join(raised.value.problems[1:])
    assert {name for name in problems if problems[name]} == {"franka_split_keys_v21", "so101_dual_empty_v21"}
    assert "--data.action-sequence-keys with one or more of: action.joints" in problems["franka_split_keys_v21"]


def test_all_problems_are_reported_together_and_nothing_is_written():
    record("data", width=44, task="")
    flags = ["--micro-batch-size=5", "--fsdp-devices=2", "--resume", "--model.tokenizer=/nowhere.model"]
    with pytest.raises(UserError) as raised:
        trainers.train(tiny("pi05_lerobot", "--data.repo-id=./data", *flags))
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
