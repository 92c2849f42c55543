"""A user's repository, made of the example lab and the code in docs/extending.md, and the commands that run in it."""

import contextlib
import gc
import os
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import cloudpickle

import trainers
import trainers.algorithms.rl.rewards
from registry import lookup, user_code
from registry.schema.kinds import forget_derived_tables
from robots.datasets import Layout
from robots.datasets.generated import ANY_ARM, generate_dataset
from robots.named import Named
from tests.helpers import ROOT
from trainers.cli import main

EXAMPLE = ROOT / "examples/my_lab"
BLOCKS = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', (ROOT / "docs/extending.md").read_text(), re.M | re.S)
FILES = {title: code for _, title, code in BLOCKS if title and "/" not in title}
FILES |= {file.name: file.read_text() for file in Path(__file__).with_name("modules").glob("*.py")}
QUICK = ("--no-wandb-enabled", "--num-workers=0", "--frame-cache-gb=0", "--batch-size=8", "--log-interval=1")
FAST_RATE = ("--lr-schedule.warmup-steps=0", "--lr-schedule.peak-lr=1e-2", "--ema-decay=0.5")

_TABLES = [table for table in gc.get_objects() if type(table) is Named]


def write(folder, *configs):
    """Make `folder` a repository with those config files, and a small recording where their entries look for one."""
    folder = Path(folder)
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True) if "docking.py" in configs else None
    for name in FILES.keys() & configs:
        (folder / name).write_text(FILES[name])
    (folder / "pyproject.toml").write_text(f"[tool.trainbook]\nconfigs = {list(configs)}")
    cameras = {camera.slot: f"observation.images.{camera.key}" for camera in ANY_ARM.cameras}
    layout = Layout(ANY_ARM, cameras, ("observation.state",), ("action",))
    generate_dataset(folder / "recordings/stack_cups", layout, image_size=16)
    return folder


@contextlib.contextmanager
def inside(folder):
    """Work in a repository as a new process would. All that is registered or imported from it is forgotten after."""
    folder = Path(folder).resolve()
    with contextlib.ExitStack() as stack:
        stack.callback(forget_derived_tables)
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")))
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        stack.enter_context(mock.patch.multiple(lookup, _looked_for_project=False, _failures=[]))
        for table in _TABLES:
            stack.enter_context(mock.patch.multiple(table, _items=dict(table._items), _origins=dict(table._origins)))
        stack.callback(_forget_modules, folder)
        yield folder


def _forget_modules(folder):
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{folder}/"):
            if name in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)
            if module in user_code.config_modules:
                user_code.config_modules.remove(module)
            del sys.modules[name]


def record_docking(episodes):
    """Run the example's recorder. Its modules are forgotten again, so that a test can still edit them."""
    with inside("."):
        sys.path.append(str(Path.cwd()))
        runpy.run_path("record.py")["record"]("recordings/dock", episodes)


def train_line(entry, name, steps, *flags):
    return ["train", entry, f"--run-dir={name}", f"--num-train-steps={steps}", *QUICK, *map(str, flags)]


def train(entry, name, steps, *flags):
    """The run that the command finishes in the folder `name`."""
    assert main(train_line(entry, name, steps, *flags)) == 0
    return trainers.Run(Path(name).absolute())


def refusal(capsys, entry, *flags):
    """The one error with which the command refuses a run, and before it has made the run's folder."""
    capsys.readouterr()
    assert main(train_line(entry, "refused", 2, *flags)) == 2
    assert not Path("refused").exists()
    error = capsys.readouterr().err
    assert len(error.splitlines()) == 1, error
    return error
