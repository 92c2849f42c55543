"""A lab's repository for tests of whole commands: the fixture `book`."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from tests.extensions import lab
from trainers.cli import main

FILES = {
    "constants.py": "SCALE = 1.0\nUNUSED = 1\n",
    "tf.py": """
import attrs
import numpy as np

from constants import SCALE
from robots import transforms


def unrelated():
    return 1


@transforms.register("scale_arm")
class ScaleArm(transforms.Transform):
    def forward(self, sample):
        for key in sample.keys() & {"state", "actions"}:
            sample[key][..., :-1] *= SCALE
        return sample

    def inverse(self, sample):
        sample["actions"][..., :-1] /= SCALE
        return sample


@transforms.register("shift")
@attrs.frozen
class Shift(transforms.Transform):
    by: float = 0.0

    def forward(self, sample):
        return {**sample, "state": sample["state"] + self.by}
""",
    "net.py": """
from torch import nn


class Linear(nn.Module):
    def __init__(self, config, data):
        super().__init__()
        self.chunk = (config.action_horizon, data.action_width)
        self.layer = nn.Linear(data.state_width, config.action_horizon * data.action_width)

    def predict(self, batch):
        return self.layer(batch["state"]).unflatten(1, self.chunk)

    def loss(self, batch):
        return (self.predict(batch) - batch["actions"]).square()
""",
    "entries.py": """
import attrs

import registry
import tf


@registry.kind("lab.linear")
class Linear(registry.ModuleConfig):
    on_torch = "net:Linear"


registry.register(
    registry.TrainConfig(
        name="pick",
        backend="torch",
        model=Linear(action_horizon=3),
        data=registry.LeRobotData(repo_id="./recordings/stack_cups", transforms=("scale_arm",), val_fraction=0.2),
        algorithm=registry.Supervised(augment=False, val_samples=8),
        lr_schedule=registry.ConstantSchedule(peak_lr=1e-2),
        ema_decay=None,
        batch_size=4,
        num_train_steps=2,
        num_workers=0,
        frame_cache_gb=0.0,
        log_interval=1,
        wandb_enabled=False,
    )
)
""",
}


class Lab:
    """A repository with a transform, a small model and the entry `pick`. Each command runs as in a new process."""

    def __init__(self, root, capsys):
        self.root, self._capsys = root, capsys

    @contextlib.contextmanager
    def process(self, folder="."):
        with lab.inside(self.root), contextlib.chdir(self.root / folder):
            yield

    def __call__(self, *args, status=0, folder="."):
        """All that a command prints."""
        self._capsys.readouterr()
        with self.process(folder):
            found = main(list(map(str, args)))
        self.printed = self._capsys.readouterr()
        assert found == status, self.printed.out + self.printed.err
        return self.printed.out + self.printed.err

    def json(self, *args, **options):
        self(*args, "--format=json", **options)
        return json.loads(self.printed.out)

    def train(self, name, *flags, **options):
        return self("train", "pick", f"--exp-name={name}", *flags, **options)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def add(self, name, text):
        (self.root / name).write_text((self.root / name).read_text() + text)


@pytest.fixture
def book(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the cache misses an edit of the same size within a second
    lab.write(tmp_path, "entries.py")
    for name, text in FILES.items():
        Path(name).write_text(text)
    return Lab(tmp_path.resolve(), capsys)
