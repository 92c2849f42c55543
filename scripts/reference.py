"""Prints docs/reference.md, from the docstrings of the public names and the help of the config fields.

The usual generators read the source alone, and so would miss the help and the default that `setting` gives a field.
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import attrs
import docstring_parser

HEADER = """# The Python interface

`just reference` writes this page from the docstrings. [Extending](extending.md) shows these names in use.

A config class lists its own fields and members, and inherits those of its base. Every field is also a flag.
One marked † changes how a run proceeds, and not its results."""

# Each module with the names that are shown. None stands for its `__all__`.
MODULES = {
    "registry": None,
    "registry.schema": "Pi0Family",
    "registry.schema.kinds": "Kind",
    "trainers": None,
    "trainers.errors": "RunFailedError Stopped",
    "robots": "Robot Joint Camera UserError DataError",
    "robots.catalog": "get names register",
    "robots.client": "Client",
    "robots.datasets": "Episodes",
    "robots.ensemble": "Ensemble",
    "robots.errors": "Findings",
    "robots.sim": "Simulator GymnasiumSimulator Transition Rules",
    "robots.suites": "Suite register",
    "robots.transforms": "Transform register",
    "trainers.core.guidance": "Guidance",
    "trainers.core.search": "Search",
    "trainers.data.interface": "DataSpec Example Examples",
    "trainers.models.interface": "Family ModelSpec PolicySpec ImitatingSpec ExploringSpec Attempts",
    "trainers.models.generation": "GeneratingSpec",
    "trainers.algorithms.interface": "Algorithm Ingredients PolicyIngredients",
    "trainers.algorithms.training": "LearnerTraining",
    "trainers.runs.interface": "Training",
}


def prose(text: str | None) -> str:
    """The text on one line, with what Markdown would take for markup escaped outside of code spans."""
    return re.sub(r"(`.*?`)|[<*]", lambda match: match[1] or f"\\{match[0]}", " ".join((text or "").split()))


def explanation(node: Any) -> list[str]:
    """The paragraphs of a definition's docstring, and then a list of its arguments, attributes, result and errors."""
    doc = docstring_parser.parse(ast.get_docstring(node) or "", docstring_parser.Style.GOOGLE)
    labels = {"returns": "Returns", "raises": "Raises `{}`", "attribute": "Attribute `{}`"}
    items = [f"- {labels.get(own.args[0], '`{}`').format(own.args[-1])}: {prose(own.description)}" for own in doc.meta]
    paragraphs = [doc.short_description, *(doc.long_description or "").split("\n\n")]
    return list(filter(None, [*map(prose, paragraphs), "\n".join(items)]))


def signature(node: ast.FunctionDef, name: str) -> str:
    """A function's signature as its source spells it, without `self`."""
    if "property" in map(ast.unparse, node.decorator_list):
        return f"{name}: {ast.unparse(node.returns)}"
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{name}({arguments})" + f" -> {ast.unparse(node.returns)}" * (node.name != "__init__")


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def field_row(field: attrs.Attribute) -> str:
    """One config field as a row of a table."""
    kind = re.sub(r"<class '|'>|\b(\w+\.)+(?=[A-Za-z])", "", str(field.type))
    value = field.default
    default = f"`{type(value).__name__}()`" if attrs.has(type(value)) else f"`{value!r}`"
    default = "Required" if value is attrs.NOTHING else "Derived" if isinstance(value, attrs.Factory) else default
    mark = " †" * (not field.metadata["affects_results"])
    return row(f"`{field.name}`{mark}", f"`{kind}`", default, prose(field.metadata["help"]))


def class_blocks(cls: type, node: ast.ClassDef) -> Iterator[str]:
    """A class's heading, attributes, constructor, docstring, config fields and documented members."""
    fields = [own for own in getattr(cls, "__attrs_attrs__", ()) if "help" in own.metadata and not own.inherited]
    methods = [own for own in node.body if isinstance(own, ast.FunctionDef)]
    lines = [
        ast.unparse(own)
        for own in node.body
        if (isinstance(own, ast.AnnAssign) and own.target.id not in (field.name for field in fields))
        or (isinstance(own, ast.Assign) and own.targets[0].id in ("offers", "needs", "reads", "gives"))
    ]
    lines += [signature(own, node.name) for own in methods if own.name == "__init__"]
    yield f"### `class {node.name}({', '.join(map(ast.unparse, node.bases))})`".replace("()", "")
    if lines:
        yield "\n".join(["```", *lines, "```"])  # ruff would reformat a block that is marked as Python
    yield from explanation(node)
    if fields:
        yield "\n".join(["| Field | Type | Default | Meaning |", "| --- | --- | --- | --- |", *map(field_row, fields)])
    members = []
    for own in methods:
        if ast.get_docstring(own) and not own.name.startswith("_"):
            abstract = " (abstract)" * (own.name in getattr(cls, "__abstractmethods__", ()))
            text = " ".join(explanation(own)).replace("\n- ", " ").replace(" - ", " ")
            members.append(row(f"`{signature(own, own.name)}`{abstract}", text))
    if members:
        yield "\n".join(["| Member | Meaning |", "| --- | --- |", *members])


def blocks() -> Iterator[str]:
    """The page's headings, paragraphs and tables, in order."""
    yield HEADER
    yield ", ".join(f"[`{path}`](#{path.replace('.', '')})" for path in MODULES)
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        yield f"## `{path}`"
        for name in names.split() if names else module.__all__:
            thing = getattr(module, name)
            (node,) = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
            if isinstance(node, ast.ClassDef):
                yield from class_blocks(thing, node)
            else:
                yield from (f"### `{name}`", f"`{signature(node, name)}`", *explanation(node))


if __name__ == "__main__":
    print(*blocks(), sep="\n\n")
