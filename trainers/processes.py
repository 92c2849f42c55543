"""Child processes that are their parent's to stop."""

import ctypes
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_tied(command: Sequence[str | Path], **options: Any) -> subprocess.Popen:
    """Start a process that hears no signal from our terminal, and is killed if this thread ends before it."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    tie = prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))
    return subprocess.Popen(command, start_new_session=True, preexec_fn=tie, **options)
