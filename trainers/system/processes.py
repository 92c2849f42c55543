"""Starts a process that is bound to this one."""

import ctypes
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

_PR_SET_PDEATHSIG = 1


def start_bound(
    command: Sequence[str], environment: Mapping[str, str], output: IO | None, directory: Path
) -> subprocess.Popen:
    """Start a process that dies with this one. It hears signals only through this one, so one Ctrl-C is not two."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    return subprocess.Popen(
        command,
        env=environment,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),
    )
