"""What a container leaves of the machine's memory."""

from pathlib import Path

import pytest

from trainers.system import host

MIB = 2**20


@pytest.mark.parametrize(
    ("line", "group", "limit", "usage", "statistics"),
    [
        ("0::/job/task", "job", "memory.max", "memory.current", {"file": 45, "active_file": 10, "inactive_file": 30}),
        (
            *("4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes"),
            {"inactive_file": 7, "total_active_file": 15, "total_inactive_file": 25},
        ),
    ],
    ids=["v2", "v1"],
)
def test_all_of_a_container_counts_but_its_page_cache(monkeypatch, line, group, limit, usage, statistics):
    monkeypatch.setattr(host, "OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(host, "CGROUP_ROOT", Path())
    Path("cgroup").write_text(line)
    Path(group).mkdir(parents=True)
    Path(group, limit).write_text(f"{100 * MIB}\n")
    Path(group, usage).write_text(f"{95 * MIB}\n")
    Path(group, "memory.stat").write_text("".join(f"{name} {size * MIB}\n" for name, size in statistics.items()))
    assert host.available_memory() == 45 * MIB
