"""This machine's memory, within a container's limit."""

from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def available_memory() -> int:
    """What this process could still take. Under a limit, page cache and other processes are taken to give way."""
    own = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - own for limit in _limits())])


def _limits() -> list[int]:
    """Those of our control group and of all above it, in both versions of cgroups."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            files += [CGROUP_ROOT / controllers / folder / name for folder in (own, *own.parents)]
    return [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdecimal()]
