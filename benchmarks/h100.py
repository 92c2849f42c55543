"""The table of docs/performance.md: pi0.5 on both backends beside openpi, on this machine's GPU.

    python benchmarks/h100.py /scratch

Most of its time goes to compiling. The folder gets openpi, installed by pip from its published wheel, 13 GB of
stand-ins, and each measurement's result. Those that are already there are not repeated.
"""

import argparse
import functools
import json
import operator
import os
import subprocess
import sys
from pathlib import Path

from openpi_speed import WHEELS

BACKENDS = {"JAX": "jax", "Torch": "torch"}
HERE = Path(__file__).parent


class Measurements:
    """Each runs in a process of its own, so that it has the whole card."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.failed = folder, []

    def ours(self, script: str, *flags: str) -> dict[str, dict]:
        return {title: self.run(script, *flags, f"--backend={name}") for title, name in BACKENDS.items()}

    def openpi(self) -> dict:
        peer = self.folder / "peer"
        if not peer.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={peer}", *WHEELS]
            subprocess.run(install, check=True)
        path = os.pathsep.join(filter(None, [str(peer), os.environ.get("PYTHONPATH")]))
        return self.run("openpi_speed", PYTHONPATH=path)

    def run(self, script: str, *flags: str, **environment: str) -> dict:
        name = " ".join([script, *(flag for flag in flags if flag != str(self.folder))])
        result = self.folder / f"{name}.json"
        if not result.exists():
            print(f"Running {name}", file=sys.stderr, flush=True)
            command = [sys.executable, HERE / f"{script}.py", *flags]
            done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=False)
            print(done.stdout, end="", file=sys.stderr, flush=True)
            if done.returncode:
                self.failed.append(name)
                return {}
            result.write_text(done.stdout.splitlines()[-1])
        return json.loads(result.read_text())


def print_row(title: str, results: dict[str, dict], *path: str, scale: float = 1, peer: str = "") -> None:
    print(f"| {title} | {' | '.join(cell(result, *path, scale=scale) for result in results.values())} | {peer} |")


def cell(result: dict, *path: str, scale: float = 1) -> str:
    return f"{functools.reduce(operator.getitem, path, result) * scale:.3g}" if result else "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    measure, rate = Measurements(folder), "samples_per_second"

    libero, theirs = measure.ours("step", "--batch-sizes", "32", "256"), measure.openpi()
    launch = measure.ours("launch", str(folder))
    lora = measure.ours("step", "--entry=pi05_lerobot_lora", "--card-gb=22", "--samples=192")
    aloha, latency = measure.ours("step", "--entry=pi05_aloha", "--samples=192"), measure.ours("latency")
    gradients, draws = measure.run("gradients"), measure.ours("step", "--algorithm.noise-draws=8", "--samples=192")
    alone, worker = (measure.ours("step", "--entry=libero_sft", *more) for more in ([], ["--cluster.workers=1"]))
    wide, served = measure.ours("latency", "--entry=pi05_aloha", "--whole-prompt"), measure.ours("serving")
    fp8 = "--backend=torch", "--model.dtype=float8"
    fp8_step, fp8_chunk = (
        measure.run("step", *fp8),
        measure.run("latency", "--entry=pi05_aloha", "--whole-prompt", *fp8),
    )

    shipped, trimmed, their_aloha = (cell(theirs, case, rate) for case in ("libero", "trimmed", "aloha"))
    print(f"| {libero['JAX'].get('device')} | {' | '.join(BACKENDS)} | openpi |\n| --- | --- | --- | --- |")
    print_row("`pi05_libero` at batch 32, samples/s", libero, "batches", "32", rate, peer=shipped)
    print_row("The same, with openpi trimmed by hand", libero, "batches", "32", rate, peer=trimmed)
    print_row("The same, with steps back to back", libero, "back_to_back")
    print(f"| The same in FP8 | | {cell(fp8_step, 'batches', '32', rate)} | |")
    print_row("At batch 256", libero, "batches", "256", rate)
    print_row("Its peak memory, GiB", libero, "peak_bytes", scale=2**-30)
    print_row("`pi05_aloha` at batch 32, samples/s", aloha, "batches", "32", rate, peer=their_aloha)
    print_row("`train pi05_libero` from video at batch 32, samples/s", launch, rate)
    print_row("Its wait for data, % of the time", launch, "share_waiting", scale=100)
    print_row("Its second launch until the first step is done, s", launch, "seconds_to_first_step")
    print_row("`pi05_lerobot_lora` at batch 32 in 22 GB, samples/s", lora, "batches", "32", rate)
    print_row("Its peak memory, GB", lora, "peak_bytes", scale=1e-9)
    their_ms = cell(theirs, "latency", "seconds", "median", scale=1e3)
    print_row("One action chunk at batch 1, ms", latency, "seconds", "median", scale=1e3, peer=their_ms)
    print_row("The same at flash-vla's shape", wide, "seconds", "median", scale=1e3)
    print(f"| The same by its clock | | {cell(wide['Torch'], 'on_device', 'min', scale=1e3)} | |")
    print(f"| The same in FP8 | | {cell(fp8_chunk, 'on_device', 'min', scale=1e3)} | |")
    print_row("Eight clients of a server, chunks/s", served, "8 clients", "chunks_per_second")
    print_row("Their wait, 99th percentile, ms", served, "8 clients", "p99_ms")
    print_row("A client's wait beside the model at 480x640, ms", served, "one client, 480x640", "beside_the_model_ms")
    print_row("A chunk with guidance, ms", served, "one client, guided", "model_ms")
    print_row("`pi05_libero` with 8 noise draws, samples/s", draws, "batches", "32", rate)
    print_row("`libero_sft` at batch 32, samples/s", alone, "batches", "32", rate)
    print_row("The same as a team of one", worker, "batches", "32", rate)
    errors = {title: gradients.get(name, {}) for title, name in BACKENDS.items()}
    print_row("The worst leaf's gradient error, over plain bfloat16's", errors, "worst_ratio")
    if measure.failed:
        sys.exit(f"Failed: {'; '.join(measure.failed)}")


if __name__ == "__main__":
    main()
