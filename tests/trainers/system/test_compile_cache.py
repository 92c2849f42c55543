import fcntl
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainers.system.compile_cache import CompileCache


def launch(folder):
    """One that ends at once, and so gives up its lock."""
    return CompileCache(folder).folder


def contents(folder):
    return {file.name: file.read_text() for file in folder.rglob("*.cubin")}


@pytest.fixture
def folder(tmp_path):
    cache = CompileCache(tmp_path / "compiled/torch")
    (cache.folder / "triton").mkdir()
    for name in "ab":
        (cache.folder / f"triton/{name}.cubin").write_text(name)
    cache.seal()
    return cache.folder


def test_what_was_sealed_is_kept_and_what_was_not_is_dropped(folder, caplog):
    (folder / "half_written.cubin").write_text("")
    assert contents(launch(folder)) == {"a.cubin": "a", "b.cubin": "b"}
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "damage"),
    [("triton/a.cubin", "x"), ("triton/a.cubin", None), ("checksums.json", '{"tri'), ("checksums.json", "[]")],
)
def test_a_damaged_cache_is_emptied(folder, name, damage, caplog):
    (folder / name).unlink() if damage is None else (folder / name).write_text(damage)
    assert launch(folder) == folder
    assert not contents(folder)
    assert "damaged" in caplog.text


def test_a_deleted_cache_starts_again(folder):
    shutil.rmtree(folder.parent)
    assert launch(folder).is_dir()


def test_nothing_is_removed_under_a_running_launch(folder):
    running = CompileCache(folder)
    (folder / "new.cubin").write_text("new")
    assert launch(folder) == folder
    (folder / "triton/a.cubin").write_text("x")
    assert not contents(launch(folder))
    assert contents(running.folder) == {"a.cubin": "x", "b.cubin": "b", "new.cubin": "new"}


def test_a_folder_that_cannot_be_made_only_costs_time(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert launch(tmp_path / "file/torch").is_dir()
    assert "XDG_CACHE_HOME" in caplog.text


def test_ranks_that_start_together_share_a_new_folder(tmp_path):
    with ThreadPoolExecutor(8) as ranks:
        for folder in (tmp_path / str(number) for number in range(50)):
            assert list(ranks.map(launch, [folder] * 8)) == [folder] * 8


def test_a_launch_that_cannot_repair_the_folder_keeps_no_other_waiting(tmp_path):
    (folder := tmp_path / "torch").symlink_to(tmp_path)  # which cannot be removed as a tree
    running = CompileCache(folder)
    assert running.folder != folder
    with (tmp_path / "torch.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
