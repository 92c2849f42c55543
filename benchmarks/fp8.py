"""What `--model.dtype float8` does to a full-size pi0.5 with random weights. `gradients.py` has its gradient's error.

    python benchmarks/fp8.py actions
    python benchmarks/fp8.py losses RECORDING

`actions` gives the distance of served chunks from those in float32. `losses` trains on a recording in bfloat16 and in
FP8, on the same batches, and gives the mean loss of each 50 steps. Any override of `train` is accepted.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from latency import sampler
from launch import rows_of_launch

import registry

TYPES, WINDOW = ("bfloat16", "float8"), 50
TRAINING = (
    *("pi05_lerobot", "--backend=torch", "--batch-size=8", "--ema-decay=None", "--log-interval=1"),
    *("--model.tokenizer=builtin:bytes", "--model.max-token-len=400"),
    *("--weight-loader.params-path=None", "--weight-loader.allow-random"),
    *("--lr-schedule.warmup-steps=30", "--lr-schedule.peak-lr=5e-5", "--num-train-steps=1000"),
)


def action_errors(config: registry.TrainConfig) -> dict[str, dict[str, float]]:
    def actions(*overrides: str) -> np.ndarray:
        sample, _ = sampler(registry.override(config, ["--batch-size=8", "--backend=torch", *overrides]))
        return np.stack([sample(0), sample(1)])

    exact = actions("--model.dtype=float32", "--model.pytorch-compile-mode=None")
    errors = {dtype: actions(f"--model.dtype={dtype}") - exact for dtype in TYPES}
    return {
        dtype: {"relative": float(np.linalg.norm(error) / np.linalg.norm(exact)), "largest": float(abs(error).max())}
        for dtype, error in errors.items()
    }


def losses(recording: Path, dtype: str, steps: int, overrides: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        own = [f"--data.repo-id={recording}", f"--assets-base-dir={folder}", f"--model.dtype={dtype}"]
        return [row["loss"] for row in rows_of_launch([*TRAINING, *own, *overrides], steps)[:steps]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=["actions", "losses"])
    parser.add_argument("recording", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=300, help=f"a multiple of {WINDOW}")
    options, overrides = parser.parse_known_args()
    if options.what == "actions":
        print(json.dumps(action_errors(registry.override(registry.get("pi05_libero"), overrides))))
        return
    for dtype in TYPES:
        found = losses(options.recording.absolute(), dtype, options.steps, overrides)
        print(dtype, np.reshape(found, (-1, WINDOW)).mean(axis=1).round(4))


if __name__ == "__main__":
    main()
