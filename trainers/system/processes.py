"""Starts processes that end with this one."""

import ctypes
import signal
import subprocess
import sys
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


def start_kept(
    command: Sequence[str], environment: Mapping[str, str], output: IO, directory: Path | None = None
) -> subprocess.Popen:
    """Start a program whose own children must not outlive this process either. `communicate` ends all of them."""
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("keeper.py"), *command],
        env=environment,
        cwd=directory,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
