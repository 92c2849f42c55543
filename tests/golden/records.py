"""The record of a finished run, and its comparison with one that was written earlier.

A record holds every metric but the timings, and a summary of the last checkpoint. On a machine with the signature of
the one that wrote it, all of it must match to the bit. Elsewhere the numbers must match within a tolerance, and the
checksums are left out.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import registry
import trainers
from tests.helpers import outcome

# Holding the libraries to AVX2 on the recording machine moved no number by more than 4% of its tolerance.
TOLERANCES = {"float32": {"rel": 1e-4, "abs": 1e-5}, "bfloat16": {"rel": 1e-2, "abs": 1e-3}}
SINCE_THE_RELEASE = ("val_action_error", "val_unusable_answers")  # which the records of 0.1.0 lack
LIBRARIES = ("flax", "jax", "jaxlib", "numpy", "optax", "pillow", "torch", "transformers")


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def signature():
    """What decides how this machine rounds."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "processor": model[1] if model else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "gpus": torch.cuda.device_count(),
        "libc": " ".join(platform.libc_ver()),
        "xla_flags": os.environ.get("XLA_FLAGS"),
        **{name: importlib.metadata.version(name) for name in LIBRARIES},
    }


@contextlib.contextmanager
def one_thread():
    """Torch rounds its sums differently on each number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def record_of(run):
    found = outcome(run)
    # A record's `param_norm` is that of imitation, the norm of the kernels. The GRPOs of 0.1.0 logged other norms.
    left_out = () if isinstance(run.config.algorithm, registry.Supervised) else ("param_norm",)
    layout, checksums = {}, defaultdict(dict)
    for tree, arrays in found["arrays"].items():
        for path, array in arrays.items():
            layout[f"{tree}/{path}"] = array["shape"], array["dtype"]
            checksums[f"{tree}/{path.partition('/')[0]}"][path] = array["xxh3"]
    return {
        "signature": signature(),
        "rows": [{name: value for name, value in row.items() if name not in left_out} for row in found["rows"]],
        "weights": measure_weights(run),
        "layout": digest(layout),
        "checksums": {group: digest(arrays) for group, arrays in checksums.items()},
    }


def measure_weights(run):
    """The norm and the sum of the served weights of each part of the model. Adapters count as a part of their own."""
    parts = defaultdict(list)
    for name, values in sorted(trainers.read_params(run).items()):
        part = "adapters" if "lora" in name else re.match(r"(PaliGemma/|model\.)?[^./]+", name)[0]
        parts[part].append(values.astype(np.float64).ravel())
    measures = {}
    for part, leaves in parts.items():
        values = np.concatenate(leaves)
        measures |= {f"{part} norm": float(np.sqrt(np.square(values).sum())), f"{part} sum": float(values.sum())}
    return measures


def write_record(run, file):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(record_of(run), indent=1) + "\n")


def assert_matches(run, file):
    found, recorded = record_of(run), json.loads(file.read_text())
    differences = [name for name, value in recorded["signature"].items() if found["signature"][name] != value]
    tolerance = TOLERANCES[run.config.model.dtype] if differences else {"rel": 0, "abs": 0}
    for row, recorded_row in zip(found["rows"], recorded["rows"], strict=True):
        row = {name: value for name, value in row.items() if name in recorded_row or name not in SINCE_THE_RELEASE}
        assert row == pytest.approx(recorded_row, **tolerance), f"step {row['step']}"
    assert found["layout"] == recorded["layout"], "the names, shapes or types of the saved arrays have changed"
    assert found["weights"] == pytest.approx(recorded["weights"], **tolerance)
    if differences:
        warnings.warn(f"Compared within a tolerance only: this machine differs in {differences}.", stacklevel=1)
    else:
        assert found["checksums"] == recorded["checksums"]
