"""Writes the Python source that registers a variant of an entry, for `trainbook new`."""

import json
from typing import Any

import attrs

from registry.schema import TrainConfig
from registry.schema.kinds import Kind
from robots import catalog
from robots.spec import Robot

_WIDTH = 100


def variant_source(base: TrainConfig, variant: TrainConfig, base_expression: str) -> str:
    """The source of a module that registers `variant`, stating only where it differs from `base`.

    Several such sources can share a file.
    """
    call = _call("registry.register", [_expression(variant, base, "base")])
    imports = ["import attrs", "", "import registry"] + ["from robots import catalog"] * ("catalog.get(" in call)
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
        assert catalog.get(value.name) == value  # flags can only name one
        return f"catalog.get({literal(value.name)})"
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


def _call(function: str, arguments: list[str]) -> str:
    if len(line := f"{function}({', '.join(arguments)})") <= _WIDTH - 20 and "\n" not in line:
        return line
    return f"{function}(\n" + "".join("    " + argument.replace("\n", "\n    ") + ",\n" for argument in arguments) + ")"
