import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

import registry
from robots.files import write_bytes
from tests.helpers import command, record, train_tokenizer
from tests.trainers.servers import Hub, Storage, files_under, serving
from tests.vectors import REFERENCE
from trainers import read_params
from trainers.models import starting_weights
from trainers.system.assets import AssetError, bucket, resolve, resolve_dataset

BIG = random.Random(0).randbytes(300_000)


@pytest.fixture
def storage(monkeypatch):
    with serving(Storage) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(bucket, "_RETRY", bucket._RETRY.with_delay(0.01, 0.01).with_timeout(0.5))
        server.files["bucket/folder/big"] = BIG
        yield server


@pytest.fixture
def hub(monkeypatch):
    """The client reads its variables on import, so only commands in a new process may use this."""
    with serving(Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        yield server


def cached(path):
    return Path(os.environ["OPENPI_DATA_HOME"]) / path


def test_a_checkpoint_lands_in_openpis_cache_and_is_not_fetched_twice(storage):
    storage.files |= files_under(REFERENCE / "pi05", "openpi-assets/checkpoints/x/")
    storage.files["openpi-assets/checkpoints/x/params_old/other"] = b"not wanted"
    assert resolve("gs://openpi-assets/checkpoints/x/params", fetch=False) is None
    assert not storage.requests

    path = resolve("gs://openpi-assets/checkpoints/x/params/", fetch=True)
    assert path == cached("openpi-assets/checkpoints/x/params")
    assert files_under(path) == files_under(REFERENCE / "pi05/params")
    assert len(read_params(path)) == 51

    storage.requests.clear()
    assert resolve("s3://openpi-assets/checkpoints/x/params", fetch=True) == path
    assert not storage.requests


def test_a_checkpoint_whose_assets_are_cached_still_gets_its_weights(storage):
    storage.files |= files_under(REFERENCE / "pi05", "bucket/x/")
    resolve("gs://bucket/x/assets", fetch=True, inside="demo/tiny_arm")
    config = registry.TrainConfig(name="x", weight_loader=registry.WeightLoader(params_path="gs://bucket/x"))
    assert len(read_params(starting_weights.locate(config, fetch=True))) == 51


@pytest.mark.parametrize("part", ["params", "assets/demo/tiny_arm"])
def test_a_folder_of_which_a_part_is_cached_is_completed_once(storage, part):
    storage.files |= files_under(REFERENCE / "pi05", "bucket/x/")
    resolve("gs://bucket/x", fetch=True, inside=part)
    storage.requests.clear()
    assert files_under(resolve("gs://bucket/x", fetch=True)) == files_under(REFERENCE / "pi05")
    assert not any(path.startswith(f"/bucket/x/{part}") for path, _ in storage.requests)

    storage.requests.clear()
    assert resolve("gs://bucket/x", fetch=True) == cached("bucket/x")
    assert not storage.requests


def test_an_object_that_was_uploaded_in_parts_is_checked_too(storage):
    storage.composite, storage.corrupt = True, lambda data: data[::-1]
    with pytest.raises(AssetError, match="wrong checksum"):
        resolve("gs://bucket/folder", fetch=True)
    storage.corrupt = lambda data: data
    assert resolve("gs://bucket/folder/big", fetch=True).read_bytes() == BIG


def test_a_dropped_connection_continues_where_it_ended(storage):
    storage.cut_after = lambda start: 70_000
    assert resolve("gs://bucket/folder/big", fetch=True).read_bytes() == BIG
    assert [header for _, header in storage.requests if header] == [f"bytes={n * 2**16}-" for n in range(5)]


def test_a_failed_download_is_invisible_and_the_next_one_resumes_it(storage):
    storage.cut_after = lambda start: 0 if start else 2**17
    with pytest.raises(AssetError, match="Run the command again"):
        resolve("gs://bucket/folder", fetch=True)
    assert not cached("bucket/folder").exists()

    storage.cut_after = lambda start: None
    storage.requests.clear()
    assert (resolve("gs://bucket/folder", fetch=True) / "big").read_bytes() == BIG
    assert [header for _, header in storage.requests if header] == [f"bytes={2**17}-"]
    assert not cached("bucket/folder.partial").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_corrupt_leftover_is_replaced(storage, ranges):
    storage.ranges = ranges
    cached("bucket/folder.partial").mkdir(parents=True)
    cached("bucket/folder.partial/big").write_bytes(b"rubbish")
    assert (resolve("gs://bucket/folder", fetch=True) / "big").read_bytes() == BIG


def test_corrupt_bytes_never_reach_the_cache(storage):
    storage.corrupt = lambda data: data[::-1]
    with pytest.raises(AssetError, match="wrong checksum"):
        resolve("gs://bucket/folder", fetch=True)
    assert not cached("bucket/folder").exists()


def test_two_jobs_download_once(storage):
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: resolve("gs://bucket/folder", fetch=True), range(2))) == {cached("bucket/folder")}
    assert sum(path == "/bucket/folder/big" for path, _ in storage.requests) == 1


def test_names_cannot_leave_the_cache(storage):
    storage.files["bucket/folder/../../../escaped"] = b"x"
    with pytest.raises(AssetError, match="outside"):
        resolve("gs://bucket/folder", fetch=True)
    with pytest.raises(AssetError, match="not of the form"):
        resolve("gs://bucket/../x", fetch=True)


def test_a_wrong_name_is_an_error(storage):
    with pytest.raises(AssetError, match="nothing under that name"):
        resolve("gs://bucket/fold", fetch=True)


def test_offline_says_where_to_put_the_file(storage, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(AssetError, match=f"is not at {cached('bucket/folder')}"):
        resolve("gs://bucket/folder", fetch=True)
    assert not storage.requests


def test_a_dataset_is_found_by_path_or_where_lerobot_keeps_it():
    home = Path(os.environ["HF_LEROBOT_HOME"])
    kept = record(home / "me/kept")
    assert resolve_dataset("me/kept", None, fetch=True) == kept
    assert resolve_dataset(str(record("data/mine")), None, fetch=True) == Path("data/mine")

    snapshot = record(home / "hub/datasets--me--new/snapshots/abc")
    (home / "hub/datasets--me--new/refs").mkdir()
    (home / "hub/datasets--me--new/refs/v3.0").write_text("abc")
    assert resolve_dataset("me/new", None, fetch=True) == snapshot


@pytest.mark.parametrize("path", ["./me/typo", "/nowhere/typo", "data/typo", "a/b/c", "typo"])
def test_the_hub_is_never_asked_about_a_path(hub, path):
    Path("data").mkdir()
    result = command("compute-norm-stats", "pi05_lerobot", "--data.repo-id", path)
    assert (result.returncode, hub.requests) == (2, [])
    assert f"There is no meta/info.json in {Path(path).absolute()}" in result.stderr


def test_an_unknown_dataset_says_where_it_was_looked_for(hub):
    result = command("compute-norm-stats", "pi05_lerobot", "--data.repo-id", "me/typo")
    assert result.returncode == 2
    assert f"not at {os.environ['HF_LEROBOT_HOME']}/me/typo" in result.stderr


@pytest.mark.parametrize("arrives", [{}, {"meta/info.json": b"{}", "data/0.parquet": b"cut"}])
def test_a_dataset_is_not_there_until_all_its_files_are(arrives, monkeypatch):
    def gives_up_quietly(*_, local_dir, **__):
        for name, content in arrives.items():
            write_bytes(local_dir / name, content)

    with serving(Hub) as server:
        server.files["me/data"] = {"meta/info.json": b"{}", "data/0.parquet": b"whole"}
        api = huggingface_hub.HfApi(endpoint=server.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        for name in ("list_repo_refs", "dataset_info", "list_repo_tree"):
            monkeypatch.setattr(huggingface_hub, name, getattr(api, name))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", gives_up_quietly)
        with pytest.raises(AssetError, match="of its 2 files have not arrived whole"):
            resolve_dataset("me/data", None, fetch=True)
        with pytest.raises(AssetError, match="does not have the revision asked of the dataset me/data"):
            resolve_dataset("me/data", "v9", fetch=True)
    assert resolve_dataset("me/data", None, fetch=False) is None


@pytest.mark.slow
@pytest.mark.long
def test_what_fetch_stages_from_a_mirror_trains_offline(hub, monkeypatch):
    common = ["--tiny", "--backend=torch", "--no-wandb-enabled", "--num-workers=0", "--num-train-steps=1"]
    common += ["--model.tokenizer", "me/tokenizer", "--data.repo-id", "me/recording"]
    hub.files["me/recording"] = files_under(record("recording"))
    hub.files["me/tokenizer"] = {"tokenizer.model": train_tokenizer("t.model").read_bytes(), "weights.bin": b"large"}
    assert command("train", "pi05_lerobot", *common, "--exp-name=base", "--ema-decay=None").returncode == 0
    hub.files["me/weights"] = files_under(Path("checkpoints/pi05_lerobot.tiny/base/1"))
    for folder in ("recording", "assets", os.environ["HF_HOME"], os.environ["HF_LEROBOT_HOME"]):
        shutil.rmtree(folder)

    flags = [*common, "--weight-loader.params-path=me/weights", "--data.assets.assets-dir=hf://me/weights/assets"]
    assert command("trainbook", "fetch", "pi05_lerobot", *flags).returncode == 0
    asked = " ".join(path for path, _ in hub.requests)
    assert "me/recording/revision/v2.1" in asked
    assert "weights.bin" not in asked
    assert "train_state" not in asked

    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = command("train", "pi05_lerobot", *flags, "--exp-name=offline")
    assert (result.returncode, hub.requests) == (0, []), result.stderr
    assert "Weights: loaded 51 tensors" in result.stdout
    assert "Computed statistics" not in result.stdout
