"""Time the commands that should answer at once, from the start of the process to its end.

python benchmarks/commands.py
"""

import os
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
    "train pi05_libro",
    "train pi05_libero --batch-sise 3",
    "train pi05_libero --help",
    "list",
    "show pi05_libero",
    "diff pi0_libero pi05_libero",
    "snapshot --check",
)


def seconds(command: str, **environment: str) -> float:
    line = [Path(sys.executable).with_name("trainbook"), *command.split()]
    start = time.perf_counter()
    subprocess.run(line, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - start


def report(label: str, command: str, **environment: str) -> None:
    print(f"{statistics.median(seconds(command, **environment) for _ in range(5)):.2f} s  {command}{label}")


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
