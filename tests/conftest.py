import atexit
import importlib.metadata
import os
import shutil
import signal
import tempfile

import pytest

# Before any of these libraries is imported: no test may reach beyond this machine.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
os.environ.pop("TRAINBOOK_CONFIGS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # every launch would compile the sources again

# Under nohup, or in a script's background, these are ignored. The runs that the tests signal would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the other core has tests of its own
else:
    # At these sizes JAX spends its time compiling. So it hardly optimises, and all processes share what it builds.
    has_old_emitters = importlib.metadata.version("jaxlib").startswith("0.10.")
    os.environ.update(
        XLA_FLAGS="--xla_backend_optimization_level=0" + " --xla_cpu_use_fusion_emitters=false" * has_old_emitters,
        JAX_COMPILATION_CACHE_DIR=tempfile.mkdtemp(prefix="compiled-"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="how often the fault test kills each backend's run")
    parser.addoption("--record-goldens", action="store_true", help="write the files in tests/golden/runs again")


@pytest.fixture(params=["jax", "torch"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def scratch_home(tmp_path, monkeypatch):
    """Run in an empty folder, with empty caches."""
    monkeypatch.chdir(tmp_path)
    for variable in (
        "HF_HOME",
        "HF_LEROBOT_HOME",
        "OPENPI_DATA_HOME",
        "XDG_CACHE_HOME",
        "WANDB_CACHE_DIR",
        "WANDB_CONFIG_DIR",
        "WANDB_DATA_DIR",
    ):
        monkeypatch.setenv(variable, str(tmp_path / variable.lower()))
