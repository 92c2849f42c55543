"""Prints the results of commands as tables and JSON. Control characters in a user's text are escaped."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from robots.errors import printable

_UNITS = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
_STYLES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def styled(text: str, style: str) -> str:
    wanted = os.environ.get("FORCE_COLOR") or sys.stdout.isatty()
    return f"\033[{_STYLES[style]}m{text}\033[0m" if wanted and not os.environ.get("NO_COLOR") else text


def value_text(value: Any) -> str:
    """Write a config's value as JSON. A robot is written as its name alone."""
    if isinstance(value, dict) and {"name", "state", "actions", "cameras"} <= value.keys():
        value = value["name"]
    return printable(json.dumps(value, ensure_ascii=False))


def metric_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def size_text(size: float) -> str:
    return next(f"{size / unit:.3g} {name}" for unit, name in _UNITS if size >= 0.9995 * unit or name == "kB")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns. They are never cut or wrapped, so that they can be searched and copied."""
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    print(styled(lines[0], "bold"), *lines[1:], sep="\n")
