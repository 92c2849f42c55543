"""Times `trainbook runs` and `trainbook compare` on many runs with long metrics files.

python benchmarks/listing.py /scratch/listing --runs 1000 --rows 3000
"""

import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tyro

import registry
import trainers


def main(folder: Path, /, runs: int = 1000, rows: int = 3000) -> None:
    """Copy one trained run many times, in groups of five seeds, and print the median seconds of each command."""
    flags = [
        "--exp-name=real",
        "--backend=torch",
        "--no-wandb-enabled",
        "--num-workers=0",
        "--algorithm.simulator=None",
    ]
    flags += [f"--checkpoint-base-dir={folder}/real", f"--assets-base-dir={folder}/assets", "--overwrite"]
    real = trainers.train(registry.override(registry.tiny(registry.get("demo")), flags))
    last = real.metrics[-1]
    plain = {name: value for name, value in last.items() if not name.startswith("val_")}
    early = "".join(json.dumps((plain if step % 10 else last) | {"step": step}) + "\n" for step in range(rows))
    for number in range(runs):
        values = {"exp_name": f"r{number}", "seed": number % 5, "lr_schedule.peak_lr": 1e-5 * (1 + number // 5)}
        copy = folder / "checkpoints/demo.tiny" / f"r{number}"
        shutil.copytree(
            real.path, copy, ignore=lambda path, names: names if path.endswith(("params", "train_state")) else []
        )
        (copy / "config.json").write_text(registry.to_json(registry.with_values(real.config, values)))
        (copy / "metrics.jsonl").write_text(
            early + json.dumps(last | {"step": rows, "val_loss": random.random()}) + "\n"
        )
    for words in (["runs"], ["runs", "r*"], ["compare", "r*"]):
        line, seconds = [Path(sys.executable).with_name("trainbook"), *words], []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run(line, cwd=folder, stdout=subprocess.DEVNULL, check=True)
            seconds.append(time.perf_counter() - start)
        print(f"{' '.join(words):12}{statistics.median(seconds):.2f} s")
    shutil.rmtree(folder / "checkpoints")


if __name__ == "__main__":
    tyro.cli(main)
