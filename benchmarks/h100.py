"""The tables of docs/performance.md: pi0.5 on both backends beside openpi, on this machine's GPU.

    python benchmarks/h100.py /scratch --release CHECKOUT

The folder gets openpi, installed by pip from its published wheel, 13 GB of stand-ins, and each measurement's result.
Those that are already there are not repeated, so `--only` can take the table in parts.
"""

import argparse
import functools
import json
import operator
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from openpi_speed import WHEELS

BACKENDS = ("jax", "torch")
RATE, CHUNK, CLOCK = "batches/32/samples_per_second", "seconds/median", "on_device/min"
LIBERO, WIDE, FP8 = "step --batch-sizes 32 256", "latency --entry=pi05_aloha --whole-prompt", " --model.dtype=float8"
ALOHA, LORA = "step --entry=pi05_aloha --samples=192", "step --entry=pi05_lerobot_lora --card-gb=22 --samples=192"
SFT = "step --entry=libero_sft --samples=192"


class Row(NamedTuple):
    """A figure in a script's report. `release` is the release's command for it, and `peer` its place in openpi's."""

    title: str
    command: str
    figure: str
    scale: float = 1
    release: str | None = None
    peer: str | None = None
    backends: tuple[str, ...] = BACKENDS


ROWS = [
    Row("`pi05_libero` at batch 32, samples/s", LIBERO, RATE, 1, "step", "libero/samples_per_second"),
    Row("The same, with openpi trimmed by hand", LIBERO, RATE, 1, "step", "trimmed/samples_per_second"),
    Row("The same, with steps back to back", LIBERO, "back_to_back", 1, "step"),
    Row("The same in FP8", "step" + FP8, RATE, backends=("torch",)),
    Row("The same with 8 noise draws", "step --algorithm.noise-draws=8 --samples=192", RATE),
    Row("At batch 256", LIBERO, "batches/256/samples_per_second"),
    Row("Its peak memory, GiB", LIBERO, "peak_bytes", 2**-30),
    Row("`pi05_aloha` at batch 32, samples/s", ALOHA, RATE, 1, ALOHA, "aloha/samples_per_second"),
    Row("`libero_sft` at batch 32, samples/s", SFT, RATE, 1, SFT),
    Row("The same as a team of one", SFT + " --cluster.workers=1", RATE, 1, "release team --samples=192"),
    Row("`train pi05_libero` from video at batch 32, samples/s", "launch .", "samples_per_second"),
    Row("Its wait for data, % of the time", "launch .", "share_waiting", 100),
    Row("Its second launch until the first step is done, s", "launch .", "seconds_to_first_step"),
    Row("`pi05_lerobot_lora` at batch 32 in 22 GB, samples/s", LORA, RATE),
    Row("Its peak memory, GB", LORA, "peak_bytes", 1e-9),
    Row("One action chunk at batch 1, ms", "latency", CHUNK, 1e3, "latency", "latency/" + CHUNK),
    Row("The same at flash-vla's shape", WIDE, CHUNK, 1e3, "release wide"),
    Row("The same by its clock", WIDE, CLOCK, 1e3, backends=("torch",)),
    Row("The same in FP8", WIDE + FP8, CLOCK, 1e3, backends=("torch",)),
    Row("Eight clients of a server, chunks/s", "serving", "8 clients/chunks_per_second"),
    Row("Their wait, 99th percentile, ms", "serving", "8 clients/p99_ms"),
    Row("A client's wait beside the model at 480x640, ms", "serving", "one client, 480x640/beside_the_model_ms"),
    Row("A chunk with guidance, ms", "serving", "one client, guided/model_ms"),
]


class Measurements:
    """Each runs in a process of its own, so that it has the whole card."""

    def __init__(self, folder: Path, release: Path | None, only: str) -> None:
        self.folder, self.only, self.failed = folder, only, set()
        self.roots = {"ours": Path(__file__).resolve().parents[1], "release": release and release.absolute()}

    def cells(self, row: Row) -> list[str]:
        commands = [("ours", row.command), ("release", self.roots["release"] and row.release)]
        return [
            self.cell(whose, f"{command} --backend={backend}", row.figure, row.scale)
            if command and backend in row.backends
            else ""
            for whose, command in commands
            for backend in BACKENDS
        ] + [self.cell("ours", "openpi_speed", row.peer, row.scale) if row.peer else ""]

    def cell(self, whose: str, command: str, figure: str, scale: float = 1) -> str:
        name = f"{whose} {command}"
        if not (result := self.folder / f"{name}.json").exists():
            if not re.search(self.only, name):
                return "not run"
            if name in self.failed or not (report := self.run(whose, *command.split())):
                self.failed.add(name)
                return "failed"
            result.write_text(report)
        return f"{functools.reduce(operator.getitem, figure.split('/'), json.loads(result.read_text())) * scale:.3g}"

    def run(self, whose: str, script: str, *flags: str) -> str | None:
        print("Running", whose, script, *flags, file=sys.stderr, flush=True)
        root, peer = self.roots[whose], [self.openpi()] if script == "openpi_speed" else []
        paths = os.pathsep.join(map(str, filter(None, [*peer, root, os.environ.get("PYTHONPATH")])))
        scripts = self.roots["ours" if script == "release" else whose] / "benchmarks"
        command, environment = [sys.executable, scripts / f"{script}.py", *flags], {"PYTHONPATH": paths}
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False
        )
        print(done.stdout, end="", file=sys.stderr, flush=True)
        return None if done.returncode else done.stdout.splitlines()[-1]

    def openpi(self) -> Path:
        if not (peer := self.folder / "peer").exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={peer}", *WHEELS]
            subprocess.run(install, check=True)
        return peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", type=Path, help="a checkout of release 0.1.0, whose own scripts are run too")
    parser.add_argument("--only", default="", help="a pattern for the runs to make, such as 'ours latency.*torch'")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    measure = Measurements(options.folder.absolute(), options.release, options.only)

    table = [["", "JAX", "Torch", "Release, JAX", "Release, Torch", "openpi"], ["---"] * 6]
    table += [[row.title, *measure.cells(row)] for row in ROWS]
    errors = [measure.cell("ours", "gradients", f"{backend}/worst_ratio") for backend in BACKENDS]
    table.append(["The worst leaf's gradient error, over plain bfloat16's", *errors, "", "", ""])
    print("\n".join(f"| {' | '.join(cells)} |" for cells in table))
    if measure.failed:
        sys.exit(f"Failed: {'; '.join(sorted(measure.failed))}")


if __name__ == "__main__":
    main()
