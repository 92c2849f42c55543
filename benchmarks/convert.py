"""Convert a full-size pi0.5 from openpi's Torch layout to RLinf's, and report the command's peak memory.

    python benchmarks/convert.py /scratch

The source has random float32 weights. The two files take 28 GB in that folder while it runs.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trainers.checkpoint.tensor_file import Stored, TensorFile, write_tensors

MANIFESTS = Path(__file__).parents[1] / "tests/reference/pi0/manifests"
BLOCK = 2**18


def main() -> None:
    old, new = (json.loads((MANIFESTS / f"pi05_torch_{name}.json").read_text()) for name in ("old", "new"))
    noise = np.random.default_rng(0).standard_normal(BLOCK, np.float32)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        source, destination = Path(scratch), Path(scratch) / "new"
        # In small parts: a child's peak memory starts at its parent's.
        sizes = {name: (math.prod(shape), math.gcd(math.prod(shape), BLOCK)) for name, shape in old.items()}
        values = ((name, part, noise[:block]) for name, (size, block) in sizes.items() for part in range(size // block))
        write_tensors(
            source / "model.safetensors",
            {name: Stored(tuple(shape), noise.dtype) for name, shape in old.items()},
            values,
            {},
        )

        start = time.perf_counter()
        command = subprocess.Popen([sys.executable, "-m", "trainers.cli", "convert", source, destination, "--to=rlinf"])
        _, status, usage = os.wait4(command.pid, 0)
        seconds, written = time.perf_counter() - start, TensorFile(destination / "model.safetensors").tensors
    report = {
        "status": status,
        "seconds": round(seconds),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "tensors": len(written),
        "parameters": sum(math.prod(stored.shape) for stored in written.values()),
        "matches_manifest": {name: list(stored.shape) for name, stored in written.items()} == new,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
