"""Reports this machine's cores, driver, free memory and out-of-memory kills, and names trainbook's cache folder.

psutil does not know a container's memory limit, so this module reads the control group's files itself.
"""

import contextlib
import functools
import os
import re
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
VM_STATISTICS = Path("/proc/vmstat")
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "trainbook"


def cores() -> int:
    """Count the cores that this process may run on, which in a scheduler's job are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse a batch's memory. Giving it back, and touching new pages, takes a quarter of a batch's time.

    glibc keeps up to twice the largest block that it has seen freed, and counts blocks up to 32 MiB.
    """
    bytes(31 * 2**20)


def nvidia_driver() -> str | None:
    """Return the version of NVIDIA's driver, if one is loaded."""
    with contextlib.suppress(OSError):
        if version := re.search(r"\s(\d+\.\d+[.\d]*)\s", NVIDIA_DRIVER.read_text()):
            return version[1]
    return None


def available_memory() -> int:
    """Return the bytes this process could still take, beside all the others of its machine and its container."""
    within_limits = (max(0, limit - _held_by(group)) for group, limit in _limits().items())
    return min([psutil.virtual_memory().available, *within_limits])


def memory_kills() -> int:
    """Count the processes that the kernel has killed for memory in our control group, or else on the machine."""
    files = [*_cgroup_files("memory.oom_control", "memory.events"), VM_STATISTICS]
    counts = (re.search(r"^oom_kill (\d+)$", file.read_text(), re.MULTILINE) for file in files if file.is_file())
    return next((int(count[1]) for count in counts if count), 0)


def killed_for_memory(*, since: int) -> str | None:
    """Return the end of a message that starts "A worker ...", if `memory_kills()` has risen above `since`."""
    if memory_kills() <= since:
        return None
    limit = min([psutil.virtual_memory().total, *_limits().values()])
    return (
        f"was killed for lack of memory: this machine or its container has {limit / 2**30:.1f} GiB. Raise that, or "
        "use fewer workers or simulators."
    )


def _limits() -> dict[Path, int]:
    """Return the memory limit of each control group around this process that has one, by the group's folder."""
    files = _cgroup_files("memory.limit_in_bytes", "memory.max")
    return {file.parent: int(text) for file in files if (text := file.read_text().strip()).isdecimal()}


def _held_by(group: Path) -> int:
    """Return a control group's memory, less the page cache, which the kernel gives up when it must."""
    for usage, prefix in (("memory.usage_in_bytes", "total_"), ("memory.current", "")):
        with contextlib.suppress(OSError):
            cache = re.findall(
                rf"^{prefix}(?:in)?active_file (\d+)$", (group / "memory.stat").read_text(), re.MULTILINE
            )
            return int((group / usage).read_text()) - sum(map(int, cache))
    return psutil.Process().memory_info().rss  # a sandbox may show only the limit


def _cgroup_files(in_v1: str, in_v2: str) -> list[Path]:
    """Return the files of that name in our control group and all above it, for versions 1 and 2 of cgroups."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name, own = in_v1 if controllers else in_v2, Path(group.lstrip("/"))
            files += [CGROUP_ROOT / controllers / folder / name for folder in (own, *own.parents)]
    return [file for file in files if file.is_file()]


def gpus() -> list[str]:
    """What `CUDA_VISIBLE_DEVICES` calls each GPU that this process may use."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1", "NoDevFiles")]
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def room_for_processes(bytes_each: int) -> int:
    """How many busy processes suit this machine: one for each core, within half of the memory."""
    return max(1, min(cores(), available_memory() // (2 * bytes_each)))
