"""The lab's data format: an .npz file for each episode, with `state`, `actions`, `task` and each camera's array."""

from pathlib import Path

import numpy as np

import trainers
from robots import DataError
from robots.datasets import Episodes


class NpzSource(trainers.DataSource):
    def open(self, search, config):
        if config.data.repo_id is None or config.data.robot is None:
            raise DataError("A folder of .npz files needs both --data.repo-id and --data.robot.")
        return NpzEpisodes(config.data.robot, Path(config.data.repo_id).expanduser().absolute())


class NpzEpisodes(Episodes):
    def __init__(self, robot, folder):
        self.files = sorted(folder.glob("*.npz"))
        if not self.files:
            raise DataError(f"{folder} has no .npz files. Record some with `python record.py {folder}`.")
        states, actions, tasks = ([read(file, key) for file in self.files] for key in ("state", "actions", "task"))
        super().__init__(robot, folder, states, actions, tasks)

    def picture(self, camera, row):
        episode, frame = self.locate(row)
        return read(self.files[episode], camera)[frame]

    def clip_identity(self, camera, episode):  # With this, trainbook keeps the pictures in its frame cache.
        return str(self.files[episode]), self.files[episode].stat().st_mtime_ns, camera


def read(file, key):
    with np.load(file) as arrays:
        if key not in arrays:
            raise DataError(f"{file} has no array {key!r}, only {', '.join(arrays)}.")
        return arrays[key]
