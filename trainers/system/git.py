"""Reading from a git repository where there may be none, or no git."""

import subprocess
from pathlib import Path


def output(folder: Path, *args: str) -> str:
    """What the command prints. Empty if it cannot run, or takes too long."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(folder), *args]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace")


def ask(folder: Path, *args: str) -> str | None:
    """A one-line answer."""
    return output(folder, *args).strip() or None
