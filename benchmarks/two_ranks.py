"""Train, stop and resume in bfloat16 on two ranks that share one card, and compare the result with one process's.

    python benchmarks/two_ranks.py /scratch/two-ranks
    python benchmarks/two_ranks.py /scratch/two-ranks --backends jax --caches separate --fsdp-devices 1

The ranks talk through NCCL, or through gloo on a CPU. With `separate` compile caches they are like two hosts without a
shared home. Ray is not needed: pipes carry the driver's commands in its place. All cases run side by side, each in a
folder of its own, with its output in `output.log`. Any override of `train` is accepted. The exit status is 1 if a case
fails, hangs, or differs from one process by more than the tolerance.
"""

import argparse
import concurrent.futures
import contextlib
import faulthandler
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import numpy as np
import psutil

import trainers
from robots.files import read_json
from trainers import cli
from trainers.algorithms.interface import Ingredients, algorithm_of
from trainers.backends import interface as backends
from trainers.backends.placement import Placement
from trainers.core.sharding import Meeting, Team
from trainers.launch.checks import misfits
from trainers.launch.cluster.node import LOOPBACK, free_port
from trainers.runs.interface import Saving
from trainers.runs.run import PROVENANCE, Run
from trainers.system import compile_cache
from trainers.system.workers import Workers

BACKENDS, CACHES = ("jax", "torch"), ("shared", "separate")
STOP, STEPS = 3, 6
TOLERANCES = {"loss": 0.02, "grad_norm": 0.05, "update": 0.2}
"""Relative. The update is the change of all weights from the stop to the end."""

FLAGS = (
    *("libero_sft", "--tiny", "--model.dtype=bfloat16", "--model.pytorch-compile-mode=default", "--micro-batch-size=6"),
    *(f"--num-train-steps={STEPS}", f"--save-interval={STOP}", f"--keep-period={STOP}", "--log-interval=1"),
    *("--num-workers=0", "--no-wandb-enabled", "--assets-base-dir=assets", "--run-dir=run", "--resume-or-start"),
)
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_COMPILE_THREADS": "3",  # five processes compile at once
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
USERS_CACHES = ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class Rank:
    """One rank's part of the training, in a process of its own. A call names one of its methods."""

    def __init__(self, team: Team, meeting: Meeting, environment: Mapping[str, str]) -> None:
        self.team, self.meeting, self.environment = team, meeting, environment

    def __call__(self, name: str, *args: Any) -> Any:
        return getattr(self if hasattr(self, name) else self.training, name)(*args)

    def start(self, ingredients: Ingredients) -> tuple:
        dump_stacks_on_request()
        os.environ.update(self.environment)
        config = ingredients.config
        backends.load(config.backend).join(self.meeting, self.team)
        self.training = algorithm_of(config).start(ingredients, Placement.of(config, misfits, self.team))
        return self.training.devices, self.training.attachments

    def save(self, folder: Path) -> tuple:
        saving = self.training.save(folder)
        if self.team.local_rank == 0:
            compile_cache.seal()
        return saving.arrays.result(), saving.progress


class Ranks(contextlib.ExitStack):
    """Takes the place of the driver's `Starter`, and is the `Training` that it starts. It stops the run at `STOP`."""

    def __init__(self, caches: str) -> None:
        super().__init__()
        scratch = self.enter_context(tempfile.TemporaryDirectory())
        meeting, self.ranks = Meeting(LOOPBACK, free_port(LOOPBACK), f"{scratch}/meeting"), []
        for rank in range(2):
            environment = {"NCCL_HOSTID": f"host-{rank}"}  # NCCL refuses two ranks of one host on one card
            team = Team(rank=rank, size=2, local_rank=rank, local_size=2)
            if caches == "separate":
                environment["XDG_CACHE_HOME"], team = str(Path(f"cache-{rank}").absolute()), Team(rank=rank, size=2)
            process = Workers(Rank(team, meeting, environment), 1, role="Training")
            self.ranks.append(self.enter_context(contextlib.closing(process)))

    def __getattr__(self, name: str) -> Any:
        return lambda *args: self.call(name, *args)[0]

    def call(self, name: str, *args: Any) -> list:
        calls = [rank.submit(name, *args) for rank in self.ranks]
        for call in concurrent.futures.as_completed(calls):
            call.result()  # when one fails, the other may wait for it for good
        return [call.result() for call in calls]

    def start(self, ingredients: Ingredients) -> "Ranks":
        devices, attachments = zip(*self.call("start", ingredients), strict=True)
        self.devices, self.attachments = [*itertools.chain(*devices)], attachments[0]
        return self

    def step(self, step: int) -> dict:
        if step + 1 == STOP:
            signal.raise_signal(signal.SIGUSR1)
        return self.call("step", step)[0]

    def save(self, folder: Path) -> Saving:
        slices, progress = zip(*self.call("save", folder), strict=True)
        arrays: concurrent.futures.Future = concurrent.futures.Future()
        arrays.set_result([*itertools.chain(*slices)])
        return Saving(arrays, progress[0])


def drive(caches: str, *flags: str) -> int:
    """Be one launch of `train`: on two ranks, or with the caches "alone" in this process."""
    dump_stacks_on_request()
    if caches == "alone":
        return cli.main(["train", *FLAGS, *flags, "--fsdp-devices=1"])
    with (
        mock.patch("trainers.launch.stages.Starter", return_value=Ranks(caches)),
        mock.patch("trainers.core.cluster.problems", return_value=()),  # it would ask for Ray
    ):
        return cli.main(["train", *FLAGS, "--cluster.workers=2", "--fsdp-devices=2", *flags])


def dump_stacks_on_request() -> None:
    faulthandler.register(signal.SIGUSR2)


@attrs.define
class Case:
    """The launches of one run. `problem` says why they did not end as they should."""

    backend: str
    caches: str
    folder: Path
    seconds: list[float] = attrs.Factory(list)
    problem: str | None = None

    @property
    def run(self) -> Run:
        return Run(self.folder / "run")

    def carry_out(self, overrides: list[str], deadline: float) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True)
        command = [sys.executable, "-u", Path(__file__).absolute(), "--drive", self.caches]
        command += [f"--backend={self.backend}", *overrides]
        environment = {name: value for name, value in os.environ.items() if name not in USERS_CACHES} | ENVIRONMENT
        environment["XDG_CACHE_HOME"] = str(self.folder / "cache")
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)  # noqa: PTH100
        for expected in [0] if self.caches == "alone" else [128 + signal.SIGUSR1, 0]:
            start = time.monotonic()
            with (self.folder / "output.log").open("a") as log:
                driver = psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
            try:
                if (status := driver.wait(max(0, deadline - start))) != expected:
                    self.problem = f"ended with status {status}"
            except psutil.TimeoutExpired:
                self.problem = "hung"
                end_with_stacks(driver)
            self.seconds.append(time.monotonic() - start)
            if self.problem:
                return

    def differences(self, other: "Case") -> dict[str, float]:
        """The largest relative difference in each metric, and that of the update."""
        rows = list(zip(self.run.metrics, other.run.metrics, strict=True))
        found = {name: max(abs(a[name] / b[name] - 1) for a, b in rows) for name in ("loss", "grad_norm")}
        ours, theirs = self.update(), other.update()
        return found | {"update": float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))}

    def update(self) -> np.ndarray:
        before, after = (trainers.read_params(self.run.path / str(step)) for step in (STOP, self.run.steps[-1]))
        return np.concatenate([(after[name].astype(float) - before[name].astype(float)).ravel() for name in after])


def end_with_stacks(driver: psutil.Process) -> None:
    """Have a launch's driver and ranks write their stacks to its log, and kill all of its processes."""
    family = [driver, *driver.children(recursive=True)]
    for number, processes in ((signal.SIGUSR2, [driver, *driver.children()]), (signal.SIGKILL, family)):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
            time.sleep(0.5 if number == signal.SIGUSR2 else 0)  # or else the stacks would mix


def report(case: Case, alone: Case) -> bool:
    """Print the case's row of the table, and return whether it has passed."""
    device, found = "", {}
    problem = case.problem or (alone.problem and f"one process {alone.problem}")
    if not problem:
        devices = read_json(case.run.path / PROVENANCE)["launches"][-1]["devices"]
        device, found = f"{len(devices)} x {devices[0]['name']}", case.differences(alone)
        if beyond := [name for name, most in TOLERANCES.items() if not found[name] <= most]:
            problem = f"differs in {', '.join(beyond)}"
    cells = [case.backend, case.caches, device, " + ".join(f"{seconds:.0f}" for seconds in case.seconds)]
    cells += [f"{found[name]:.1e}" if found else "" for name in TOLERANCES]
    print(f"| {' | '.join(cells)} | {problem or 'passed'} |")
    return not problem


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--seconds", type=float, default=540, help="after which whatever still runs counts as hung")
    options, overrides = parser.parse_known_args()
    cases = {
        (backend, caches): Case(backend, caches, options.folder.absolute() / f"{backend}-{caches}")
        for backend in options.backends
        for caches in ("alone", *options.caches)
    }
    deadline = time.monotonic() + options.seconds
    with concurrent.futures.ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(lambda case: case.carry_out(overrides, deadline), cases.values()))

    for case in cases.values():
        if case.problem:
            lines = (case.folder / "output.log").read_text(errors="replace").splitlines()
            print(f"{case.folder} {case.problem}:", *lines[-30:], "", sep="\n", file=sys.stderr, flush=True)
    limits = [f"{name} (at most {most})" for name, most in TOLERANCES.items()]
    titles = ["Backend", "Caches", "Devices", "Launches, s", *limits, "Result"]
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    passed = [report(case, cases[case.backend, "alone"]) for case in cases.values() if case.caches != "alone"]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(drive(*sys.argv[2:]) if sys.argv[1:2] == ["--drive"] else main())
