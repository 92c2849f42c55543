"""Runs git commands that only read. A missing repository, or a missing git, gives an empty answer."""

import subprocess
from pathlib import Path


def output(folder: Path, *args: str) -> str:
    """Return what `git ARGS` prints in `folder`, or an empty string if it cannot run or takes too long."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(folder), *args]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace")


def ask(folder: Path, *args: str) -> str | None:
    """Return the stripped output of a git command, or None if it printed nothing."""
    return output(folder, *args).strip() or None
