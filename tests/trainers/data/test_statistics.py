"""Statistics pass one check wherever they come from, and are never parted from their origin."""

import errno
import json
from pathlib import Path

import pytest

import registry
import trainers
from robots import UserError, norm_stats
from robots.norm_stats import origin
from tests.helpers import edit_json, record, tiny
from trainers.checkpoint.manifest import file_record
from trainers.data import recordings, statistics
from trainers.launch.preflight import Preflight
from trainers.system.assets import digests

OWN = Path("assets/pi05_lerobot.tiny/data/norm_stats.json")
SOUND = {"mean": [5.5] * 3, "std": [3.5] * 3, "q01": [0] * 3, "q99": [11] * 3}
BORROWED = ("--data.assets.assets-dir=old/assets", "--data.assets.asset-id=arm")


def config(*flags):
    return tiny("pi05_lerobot", "--data.repo-id=./data", "--model.action-horizon=1", *flags)


def write(path, **changes):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"norm_stats": {"state": SOUND | changes, "actions": SOUND}}))
    return Path(path)


def used(*flags):
    return Preflight(config(*flags), fetch=True).ingredients.statistics


@pytest.fixture(params=["by hand", "borrowed"])
def use(request):
    record("data")
    path, flags = (OWN, ()) if request.param == "by hand" else ("old/assets/arm/norm_stats.json", BORROWED)
    return lambda *more, **changes: write(path, **changes) and used(*flags, *more)


@pytest.mark.parametrize("changes", [{"q01": [0, 12, 0]}, {"std": [3.5, -3.5, 3.5]}])
def test_impossible_statistics_are_refused(use, changes):
    with pytest.raises(UserError, match=r"in state observation\.state\.1\. That flips their sign"):
        use(**changes)


@pytest.mark.parametrize(
    ("flags", "changes", "said"),
    [
        ((), {"q01": [0, 0, 5], "q99": [11, 11, 5]}, "no range between q01 and q99 in state observation.state.2"),
        ((), {"q01": [100, 0, 0], "q99": [111, 11, 11]}, "far outside the range"),
        ((), {"q99": [630] * 3}, "fills a sliver of the range"),
        (("--model.normalization=z_score",), {"std": [3.5, 0, 3.5]}, "far outside the range"),
    ],
)
def test_statistics_that_miss_the_data_are_named(use, flags, changes, said, caplog):
    use(*flags)
    assert "range" not in caplog.text
    use(*flags, **changes)
    assert said in caplog.text


def test_a_run_that_has_trained_with_impossible_statistics_is_only_warned(caplog):
    record("data")
    settings = recordings.written_out(config(), recordings.open_or_raise(config()))
    statistics.read_fitting(write(OWN, q01=[12] * 3), settings, was_trained_with=True)
    assert "flips their sign" in caplog.text


@pytest.mark.parametrize("record_name", ["manifest.json", "SHA256SUMS"])
def test_a_checkpoints_statistics_are_held_to_its_checksums(record_name):
    record("data")
    file, name = write("old/assets/arm/norm_stats.json"), "assets/arm/norm_stats.json"
    Path("old/params").mkdir()
    manifest = json.dumps({"format": "trainbook", "files": {name: file_record(file)}}).encode()
    Path("old", record_name).write_bytes(
        manifest if "json" in record_name else digests.as_sums(digests.listing(Path("old")))
    )
    assert used(*BORROWED).file == file
    write(file, mean=[5.4] * 3)
    with pytest.raises(UserError, match=f"{name} (is not as it was saved|has the SHA-256)"):
        used(*BORROWED)


@pytest.mark.parametrize("failing", ["write_json", "write_bytes"])
def test_a_write_that_fails_halfway_leaves_the_origin_known(failing, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    first, second = (norm_stats.read_norm_stats(write("x.json", mean=[mean] * 3)) for mean in (1, 2))
    origin.write(OWN, first, "first")
    monkeypatch.setattr(origin, failing, full_disk)
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            origin.write(OWN, second, "second")
        assert origin.of(OWN) == "first"


def test_other_line_ends_do_not_make_statistics_hand_written():
    record("data")
    trainers.compute_norm_stats(config())
    OWN.write_bytes(OWN.read_bytes().replace(b"\n", b"\r\n"))
    assert used("--data.episodes=0").values["state"].mean[0] == 2

    edit_json(OWN, lambda file: file["norm_stats"]["state"].update(mean=[3] * 3))
    assert used().values["state"].mean[0] == 3
    OWN.with_name(origin.FILE_NAME).write_text("")
    with pytest.raises(UserError, match="Run compute-norm-stats"):
        used()
    trainers.compute_norm_stats(config())
    assert used().values["state"].mean[0] == 5.5


def test_statistics_follow_the_pairs_of_the_deltas():
    record("data")
    flags = ("--data.use-delta-joint-actions", "--data.delta-from")
    assert used(*flags, 0, 1, 2).values["actions"].mean.tolist() == [0.5] * 3
    assert used(*flags, 0, 1, "none").values["actions"].mean.tolist() == [0.5, 0.5, 6]
    assert registry.override(config(*flags, 0), ["--data.delta-from", "None"]).data.delta_from is None


def test_borrowed_statistics_are_found_under_their_owner_or_listed():
    record("data")
    mine, _ = write("old/lab/data/norm_stats.json"), write("old/lab/other/norm_stats.json")
    assert used("--data.assets.assets-dir=old").file == mine
    with pytest.raises(UserError, match="asset-id with one of lab/data; lab/other"):
        used("--data.assets.assets-dir=old", "--data.assets.asset-id=data")
