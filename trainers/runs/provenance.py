"""`provenance.json`: what each launch of a run was made of."""

import datetime
import functools
import importlib.metadata
import logging
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import registry
from registry import code, project
from registry.diff import Change
from registry.user_code import config_modules
from robots.errors import UserError
from robots.files import read_json, write_json
from trainers.backends.interface import Device
from trainers.checkpoint.folder import Checkpoint
from trainers.runs.run import PROVENANCE, Run
from trainers.system import git, host
from trainers.system.assets import digests
from trainers.system.redaction import SECRET_FILES, redact, redact_command

log = logging.getLogger(__name__)

_MAX_DIFF_CHARACTERS = 1_000_000
_KEYS_OF_A_CHANGE = ("path", "old", "new", "absent", "affects_results")
_KEYS_OF_A_DEVICE = ("name", "memory_bytes", "is_accelerator", "has_compiler")


def describe_launch(
    config: registry.TrainConfig,
    devices: Sequence[Device],
    inputs: Mapping[str, Any],
    *,
    resumed: Checkpoint | None,
    changes: Sequence[Change],
    damaged: Sequence[Path],
) -> dict[str, Any]:
    """One entry of `launches`. `inputs` are the `weights`, `datasets` and `data` that the algorithm has found."""
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": resumed.step if resumed else 0,
        "command": redact_command(sys.argv),
        "directory": str(Path.cwd()),
        "fingerprint": registry.fingerprint(config),
        "code": code.digests(config),
        "changes": [{key: getattr(change, key) for key in _KEYS_OF_A_CHANGE} for change in changes],
        "damaged": [folder.name for folder in damaged],
        **inputs,
        "resumed": resumed and {"path": str(resumed.folder), "manifest_sha256": digests.of_file(resumed.manifest_file)},
        "git": frozen["git"] if (frozen := project.frozen_record()) else repository(),
        "job": {"launcher": "slurm", "id": job} if (job := os.environ.get("SLURM_JOB_ID")) else None,
        "host": platform.node(),
        "platform": platform.platform(),
        "device": devices[0].name,
        "devices": [{key: getattr(device, key) for key in _KEYS_OF_A_DEVICE} for device in devices],
        "nvidia_driver": host.nvidia_driver(),
        "python": platform.python_version(),
        "packages": _packages(),
    }


def record(run: Run, launch: dict[str, Any]) -> None:
    """Add a launch to the run's file."""
    file, earlier = run.path / PROVENANCE, []
    if file.exists():
        try:
            earlier = list(read_json(file)["launches"])
        except (UserError, KeyError, TypeError):
            log.warning("%s cannot be read. It is kept as %s.", file, file.rename(f"{file}.damaged").name)
    write_json(file, {"launches": [*earlier, launch]})


def repository() -> dict[str, Any] | None:
    """The commit, branch and diff of the repository of the user's config files, or else of the working directory."""
    files = [Path(module.__file__).resolve() for module in config_modules if module.__file__]
    folders = (*(file.parent for file in files), Path.cwd())
    root = next((Path(found) for folder in folders if (found := git.ask(folder, "rev-parse", "--show-toplevel"))), None)
    if root is None:
        return None
    plain = ("--no-ext-diff", "--no-textconv", "--no-color")
    diff = git.output(root, "diff", *plain, "HEAD", "--", ".", *(f":(exclude,glob)**/{name}" for name in SECRET_FILES))
    own = [str(file) for file in files if file.is_relative_to(root)]
    for name in git.output(root, "ls-files", "-z", "--others", "--", *own).split("\0")[:-1] if own else ():
        diff += git.output(root, "diff", *plain, "--no-index", "--", "/dev/null", name)
    return {
        "root": str(root),
        "commit": git.ask(root, "rev-parse", "--verify", "--quiet", "HEAD"),
        "branch": git.ask(root, "branch", "--show-current"),
        "diff": redact(diff[:_MAX_DIFF_CHARACTERS]),
        "diff_is_cut": len(diff) > _MAX_DIFF_CHARACTERS,
    }


@functools.cache  # what a process has imported stays as it is
def _packages() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():  # in the order of the path: the first is what gets imported
        if name := (metadata := package.metadata)["Name"]:
            versions.setdefault(name.lower(), metadata["Version"])
    return dict(sorted(versions.items()))
