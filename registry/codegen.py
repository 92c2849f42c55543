"""Writes the Python source that registers a variant of an entry, for `trainbook new`."""

import json
import re
from typing import Any

import attrs

from registry.schema import TrainConfig
from registry.schema.data import transforms
from registry.schema.kinds import Kind
from robots import catalog
from robots.spec import Robot

_WIDTH = 100


def variant_source(base: TrainConfig, variant: TrainConfig, base_expression: str) -> str:
    """The source of a module that registers `variant`, stating only where it differs from `base`.

    Several such sources can share a file.
    """
    call = _call("registry.register", [_expression(variant, base, "base")])
    names = [
        name
        for name in ("Camera", "Joint", "Robot", "catalog", "transforms")
        if re.search(rf"\b{name}(\(|\.get\()", call)
    ]
    imports = ["import attrs", "", "import registry"] + [f"from robots import {', '.join(names)}"] * bool(names)
    return "\n".join([*imports, "", f"base = {base_expression}", call, ""])


def literal(value: Any) -> str:
    """The Python literal for a JSON value, or for a tuple of JSON values."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return repr(value)


def _expression(value: Any, before: Any, before_name: str) -> str:
    if isinstance(value, Robot):
        if value.name in catalog.names() and catalog.get(value.name) == value:
            return f"catalog.get({literal(value.name)})"
        return _call("Robot", [f"{name}={_joined(item)}" for name, item in attrs.asdict(value, recurse=False).items()])
    if isinstance(value, tuple) and any(attrs.has(type(item)) for item in value):
        return _tuple([*map(_transform, value)])
    if not attrs.has(type(value)):
        return literal(value)
    same_kind = type(value) is type(before)
    if not same_kind and isinstance(value, Kind) and value.registered.is_users(value.type):
        base = next(cls for cls in type(value).__mro__ if Kind in cls.__bases__)
        fields = {name: item for name, item in attrs.asdict(value, recurse=False).items() if name != "type"}
        arguments = [f"{name}={_expression(item, None, '')}" for name, item in fields.items()]
        return _call(f"registry.{base.__name__}.named({literal(value.type)})", arguments)
    reference = before if same_kind else type(value)()
    arguments = [
        f"{name}={_expression(getattr(value, name), getattr(reference, name), f'{before_name}.{name}')}"
        for name in attrs.fields_dict(type(value))
        if getattr(value, name) != getattr(reference, name)
    ]
    if same_kind:
        return _call("attrs.evolve", [before_name, *arguments])
    return _call(f"registry.{type(value).__name__}", arguments)


def _transform(item: Any) -> str:
    if isinstance(item, str):
        return literal(item)
    values = transforms.values_of(item).items()
    arguments = [f"{name}={literal(tuple(own) if isinstance(own, list) else own)}" for name, own in values]
    return _call(f"transforms.get({literal(transforms.name_of(item))})", arguments)


def _joined(value: Any) -> str:
    """A field of a robot, whose joints and cameras are written as they print."""
    return _tuple([*map(repr, value)]) if isinstance(value, tuple) else literal(value)


def _tuple(items: list[str]) -> str:
    text = _call("", items)
    return f"{text[:-1]},)" if len(items) == 1 and "\n" not in text else text


def _call(function: str, arguments: list[str]) -> str:
    if len(line := f"{function}({', '.join(arguments)})") <= _WIDTH - 20 and "\n" not in line:
        return line
    return f"{function}(\n" + "".join("    " + argument.replace("\n", "\n    ") + ",\n" for argument in arguments) + ")"
