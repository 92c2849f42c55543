"""`provenance.json`: what each launch of a run was made of."""

import contextlib
import datetime
import importlib.metadata
import platform
import sys
from typing import Any

from robots.files import read_json, write_json
from trainers.run import PROVENANCE, Run

_PACKAGES = ("trainbook", "numpy", "jax", "jaxlib", "flax", "optax", "torch", "tensorstore", "pyarrow", "av", "pillow")


def record_launch(run: Run, step: int, facts: dict[str, Any]) -> None:
    file = run.path / PROVENANCE
    launch = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": sys.argv,
        "python": platform.python_version(),
        "packages": _versions(),
        **facts,
    }
    earlier = read_json(file)["launches"] if file.exists() else []
    write_json(file, {"launches": [*earlier, launch]})


def _versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
