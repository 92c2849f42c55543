"""Runs a command until its own input ends, and then kills it with all that it has started.

The input ends when the parent does, however that happens. After SIGKILL, Ray and vLLM would leave processes behind,
and Ray's own shutdown takes a minute.
"""

import contextlib
import ctypes
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    # Some schedulers send their early warning to every process. The command inherits this, and outlives the save.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, and so are found
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    while command.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=1)


if __name__ == "__main__":
    main()
