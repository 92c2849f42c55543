"""Runs jobs on this machine, side by side, each on GPUs of its own."""

import contextlib
import os
import subprocess
import sys

from robots.errors import UserError
from trainers.runs import wandb_agent
from trainers.studies.launchers.interface import COMMAND, Job, JobState, Launcher
from trainers.studies.launchers.resources import Resources
from trainers.system import host
from trainers.system.processes import start_bound


class Local(Launcher):
    """A lone job prints to this terminal, and has all devices. Jobs side by side each have a log and a share."""

    def __init__(self, resources: Resources, parallel: int = 1) -> None:
        super().__init__(resources, parallel)
        self._jobs: dict[str, tuple[subprocess.Popen, list[str]]] = {}

    def check(self, job: Job) -> None:
        each, present = self._gpus_of(job), len(host.gpus())
        if each * self.parallel > present:
            fix = f"Pass --parallel {present // each}" if present >= each else "Pass fewer --gpus"
            raise UserError(f"{self.parallel} jobs of {each} GPU(s) each do not fit this machine's {present}. {fix}.")

    def submit(self, job: Job) -> str:
        environment = {name: value for name, value in os.environ.items() if name not in wandb_agent.VARIABLES}
        taken = {gpu for process, own in self._jobs.values() if process.poll() is None for gpu in own}
        gpus = [gpu for gpu in host.gpus() if gpu not in taken][: self._gpus_of(job)]
        if gpus or self.resources.gpus == 0:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if self.parallel > 1:
            environment.setdefault("OMP_NUM_THREADS", str(max(1, host.cores() // self.parallel)))
        with job.log.open("a") if self.parallel > 1 else contextlib.nullcontext(sys.__stderr__) as output:
            command = [sys.executable, *COMMAND, *job.words]
            process = start_bound(command, environment | dict(job.environment), output, job.directory)
        self._jobs[str(process.pid)] = process, gpus
        return str(process.pid)

    def state(self, job_id: str) -> JobState:
        return "running" if self._jobs[job_id][0].poll() is None else "ended"

    def cancel(self, job_id: str, signal: int) -> None:
        self._jobs[job_id][0].send_signal(signal)

    def _gpus_of(self, job: Job) -> int:
        if self.resources.gpus is not None:
            return self.resources.gpus
        return job.devices if self.parallel > 1 and host.gpus() else 0
