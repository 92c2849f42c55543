"""The list of commands. Each is the function `main` in the module of its name."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path

NAMES = (
    *("train", "compute-norm-stats", "fetch", "record"),
    *("list", "show", "new", "snapshot", "diff"),
    *("sweep", "run", "submit", "cancel"),
    *("runs", "compare", "report", "lineage", "verify", "tag", "gc"),
    *("convert", "serve", "eval", "completion"),
)


def function(name: str) -> Callable[..., int | None]:
    """Import a command. It returns its exit status, or None for 0."""
    return importlib.import_module(f"trainers.cli.{name.replace('-', '_')}").main


def summary(name: str) -> str:
    """Read the first line of a command's docstring from its source, which is faster than importing it."""
    module = ast.parse(Path(__file__).with_name(f"{name.replace('-', '_')}.py").read_bytes())
    (main,) = (node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "main")
    return (ast.get_docstring(main) or "").partition("\n")[0]
