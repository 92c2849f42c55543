"""Runs commands on a Ray cluster's nodes, each in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from trainers.launch.cluster.node import REAL_HOME
from trainers.system.processes import start_bound


def largest_node() -> float:
    """The most GPUs that a node has, or without any GPU the most cores."""
    kind = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
    return max(node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"])


class _Host:
    """The actor that holds a command's devices for as long as its process runs."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], directory: Path, log: Path) -> None:
        own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        own |= {"HOME": own.get(REAL_HOME, str(Path.home())), **environment}
        with log.open("a") as output:
            self._process: subprocess.Popen = start_bound([sys.executable, *words], own, output, directory)

    def poll(self) -> int | None:
        return self._process.poll()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)


class RemoteProcess:
    """Python with the arguments `words`, on a node that has `devices` GPUs free, or so many cores without GPUs."""

    def __init__(
        self, words: Sequence[str], environment: Mapping[str, str], directory: Path, log: Path, devices: int
    ) -> None:
        needs = {"num_gpus" if ray.cluster_resources().get("GPU") else "num_cpus": devices}
        actor: Any = ray.remote(_Host)
        self._host = actor.options(**needs).remote(words, environment, directory, log)
        self._asked, self._has_started = self._host.poll.remote(), False

    def state(self) -> str:
        """Whether the process is "waiting", "running" or "ended"."""
        try:
            if ray.wait([self._asked], timeout=0.05)[0]:
                if ray.get(self._asked) is not None:
                    ray.kill(self._host)
                    return "ended"
                self._asked, self._has_started = self._host.poll.remote(), True
        except ray.exceptions.RayError:  # its node is gone
            return "ended"
        return "running" if self._has_started else "waiting"

    def send_signal(self, number: int) -> None:
        self._host.signal.remote(number) if self._has_started else ray.kill(self._host)
