"""Spreads jobs over a Ray cluster: the one at `RAY_ADDRESS`, or else one that is started here."""

import os
from typing import Any

import attrs

from registry.schema import Cluster, TrainConfig
from robots.errors import UserError
from trainers.core import cluster
from trainers.launch.cluster.connection import connect
from trainers.studies.launchers.interface import COMMAND, Job, JobState, Launcher
from trainers.studies.launchers.resources import Resources

_PASSED_ON = ("TRAINBOOK_", "WANDB_", "HF_", "OPENPI_", "XDG_", "PYTHONPATH", "JAX_", "XLA_", "NCCL_", "MUJOCO_")


class OnRay(Launcher):
    """Each job is a process on one node, which holds as many GPUs as its config needs. All nodes share the folders."""

    def __init__(self, resources: Resources, parallel: int = 1) -> None:
        super().__init__(resources, parallel)
        self._jobs: list[Any] = []
        self._is_connected = False

    def check(self, job: Job) -> None:
        devices = self.resources.gpus or job.devices
        config = TrainConfig(name="study", cluster=Cluster(workers=devices * self.parallel))
        if cluster.address(config):  # jobs wait there until devices are free
            config = attrs.evolve(config, cluster=Cluster())
        if problems := list(cluster.problems(config)):
            raise UserError(*problems)
        if not self._is_connected:
            self.enter_context(connect(config, None, counts_workers=False))
            self._is_connected = True
        from trainers.launch.cluster.processes import largest_node

        if devices > (most := largest_node()):
            raise UserError(f"A job needs {devices} devices on one node, and the largest has {most}. Pass fewer.")

    def submit(self, job: Job) -> str:
        self.check(job)
        from trainers.launch.cluster.processes import RemoteProcess  # only now: Ray reads its switches on import

        environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        words, devices = [*COMMAND, *job.words], self.resources.gpus or job.devices
        self._jobs.append(RemoteProcess(words, environment | dict(job.environment), job.directory, job.log, devices))
        return str(len(self._jobs) - 1)

    def state(self, job_id: str) -> JobState:
        return self._jobs[int(job_id)].state()

    def cancel(self, job_id: str, signal: int) -> None:
        self._jobs[int(job_id)].send_signal(signal)
