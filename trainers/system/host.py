"""Reports this machine's free memory and out-of-memory kills, and names trainbook's cache folder.

psutil does not know a container's memory limit, so this module reads the control group's files itself.
"""

import os
import re
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
VM_STATISTICS = Path("/proc/vmstat")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "trainbook"


def available_memory() -> int:
    """Return the bytes this process could still take. Only its own memory counts against a container's limit."""
    own = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - own for limit in _limits())])


def memory_kills() -> int:
    """Count the processes that the kernel has killed for memory in our control group, or else on the machine."""
    files = [*_cgroup_files("memory.oom_control", "memory.events"), VM_STATISTICS]
    counts = (re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE) for file in files if file.is_file())
    return next((int(count[1]) for count in counts if count), 0)


def killed_for_memory(*, since: int) -> str | None:
    """Return the end of a message that starts "A worker ...", if `memory_kills()` has risen above `since`."""
    if memory_kills() <= since:
        return None
    limit = min([psutil.virtual_memory().total, *_limits()])
    return (
        f"was killed for lack of memory: this machine or its container has {limit / 2**30:.1f} GiB. Raise that, or "
        "use fewer workers or simulators."
    )


def _limits() -> list[int]:
    files = _cgroup_files("memory.limit_in_bytes", "memory.max")
    return [int(text) for file in files if (text := file.read_text().strip()).isdecimal()]


def _cgroup_files(in_v1: str, in_v2: str) -> list[Path]:
    """Return the files of that name in our control group and all above it, for versions 1 and 2 of cgroups."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name, own = in_v1 if controllers else in_v2, Path(group.lstrip("/"))
            files += [CGROUP_ROOT / controllers / folder / name for folder in (own, *own.parents)]
    return [file for file in files if file.is_file()]
