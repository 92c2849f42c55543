"""Cards, drivers and teams that this machine lacks. The frameworks are only told that they have them."""

import os
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch

from robots import UserError
from tests.helpers import train
from trainers.backends import interface as backends
from trainers.backends.gpu import check_cpu_is_meant
from trainers.backends.on_jax import layers, sharded
from trainers.backends.on_jax.device import keep_compiled_code
from trainers.backends.on_torch import stores
from trainers.core.sharding import Meeting, Team
from trainers.system import host


@pytest.fixture
def driver(monkeypatch):
    """A function that installs a version of NVIDIA's driver."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(host, "NVIDIA_DRIVER", Path("version"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return lambda version: Path("version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue")


@pytest.mark.parametrize(
    ("version", "cuda", "visible", "cause"),
    [
        ("550.54.15", 13, None, "CUDA 13 needs driver 580"),
        ("470.82", 12, "0", "CUDA 12 needs driver 525"),
        ("580.65.06", None, None, "without CUDA. Install it."),
        ("580.65.06", 13, "7", "CUDA_VISIBLE_DEVICES=7 names one"),
        ("590.44", 13, None, "container was given one"),
    ],
)
def test_a_gpu_that_is_not_found_is_explained(driver, monkeypatch, version, cuda, visible, cause):
    driver(version)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UserError, match=f"driver {version}, but It finds no GPU.*{cause}"):
        check_cpu_is_meant("It", cuda, "Install it.")


def test_a_run_takes_the_cpu_beside_a_gpu_only_when_told_to(driver, monkeypatch, capsys):
    driver("535.183.01")
    assert train() == 2
    assert "Torch finds no GPU" in capsys.readouterr().err
    assert not Path("checkpoints").exists()
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert backends.load("torch").device().name == "CPU"


def test_jax_is_also_told_through_its_platforms(driver, monkeypatch):
    driver("535.183.01")
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform="cpu")])
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values={"jax_platforms": None, "jax_platform_name": ""}))
    with pytest.raises(UserError, match="JAX finds no GPU"):
        backends.load("jax").device()
    jax.config.values["jax_platforms"] = "cpu"
    assert backends.load("jax").device().name == "CPU"


@pytest.mark.parametrize(
    ("capability", "widths"), [("7.5", []), ("8.6", [72, 128]), ("9.0", [72, 128, 256]), ("12.0", [72, 128])]
)
def test_cudnn_is_used_only_where_it_has_a_backward_pass(monkeypatch, capability, widths):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "eval_shape", lambda *_: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)])
    has_kernel = layers._has_fused_attention.__wrapped__
    assert [width for width in (72, 128, 256) if has_kernel(width, jnp.bfloat16)] == widths


@pytest.mark.parametrize("users", ["", "--xla_dump_to=dump"])
def test_jax_ranks_tune_their_kernels_each_alone(monkeypatch, users):
    monkeypatch.setenv("XLA_FLAGS", users)
    heard = []
    monkeypatch.setattr(jax, "config", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: heard.extend(os.environ["XLA_FLAGS"].split()))
    sharded.join(Meeting("127.0.0.1", 1, None), Team(size=2))
    assert heard == ["--xla_gpu_shard_autotuning=false", *users.split()]


def test_the_key_of_a_compiled_program_holds_no_address(monkeypatch):
    known, settings = set(jax.config.values), {"jax_compilation_cache_dir": None}
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values=settings, update=settings.__setitem__))
    with mock.patch.dict(
        keep_compiled_code.__wrapped__.__globals__, compilation_cache=mock.Mock(), compile_cache=mock.Mock()
    ):
        keep_compiled_code.__wrapped__()
    assert settings["jax_remove_custom_partitioning_ptr_from_cache_key"] is True
    assert settings.keys() <= known


@pytest.mark.parametrize("flock", [OSError(38, "Function not implemented"), lambda *_: None], ids=["none", "void"])
def test_torch_ranks_meet_in_a_folder_without_working_locks(tmp_path, monkeypatch, flock):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert isinstance(stores.store_for(Meeting("", 0, str(tmp_path / "locked")), Team()), torch.distributed.FileStore)

    def total(rank):
        store = stores.store_for(Meeting("", 0, str(tmp_path / "meeting")), Team(rank=rank, size=2))
        value = torch.tensor([rank + 1.0])
        torch.distributed.ProcessGroupGloo(store, rank, 2).allreduce([value]).wait()
        return type(store), value.item()

    with mock.patch("fcntl.flock", side_effect=flock), ThreadPoolExecutor(2) as threads:
        assert list(threads.map(total, range(2))) == [(stores.FolderStore, 3)] * 2
