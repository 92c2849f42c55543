"""Time the commands that should answer at once, from the start of the process to its end.

    python benchmarks/commands.py

It prints the time that passed, and the processor time, which other programs on the machine disturb less.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MANY_ENTRIES = """
import attrs, registry
for seed in range(1000):
    registry.register(attrs.evolve(registry.get("pi05_aloha"), name=f"seed_{seed}", seed=seed))
"""
COMMANDS = (
    "--help",
    "trian",
    "train pi05_libro",
    "train pi05_libero --batch-sise 3",
    "serve checkpoint --prot 8001",
    "train pi05_libero --help",
    "eval --help",
    "list",
    "show pi05_libero",
    "diff pi0_libero pi05_libero",
    "snapshot --check",
    "completion --words train pi05_libero --lr",
)


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(command: str, **environment: str) -> tuple[float, float]:
    """Run a command, and return the time that passed and the processor time that it used."""
    line = [Path(sys.executable).with_name("trainbook"), *command.split()]
    start, used = time.perf_counter(), processor_seconds()
    subprocess.run(line, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - start, processor_seconds() - used


def report(label: str, command: str, **environment: str) -> None:
    passed, used = map(statistics.median, zip(*(seconds(command, **environment) for _ in range(5)), strict=True))
    print(f"{passed:.2f} s, {used:.2f} s of processor time  {command}{label}")


def main() -> None:
    for command in COMMANDS:
        report("", command)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "many.py").write_text(MANY_ENTRIES)
        seconds("snapshot", TRAINBOOK_CONFIGS=str(file))
        for command in ("list", "snapshot --check"):
            report(", with 1,000 more entries", command, TRAINBOOK_CONFIGS=str(file))


if __name__ == "__main__":
    main()
