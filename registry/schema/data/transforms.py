"""The items of `data.transforms`: the names of a user's transforms, or attrs values of their classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from registry.schema.fields import FieldError, conforms, describe, is_storable
from robots.named import TRANSFORMS

PATH = "data.transforms"

Choice = str | attrs.AttrsInstance


def name_of(item: Any) -> str:
    """The registered name of an item, which may also be in its stored form."""
    if isinstance(item, str | Mapping):
        return item if isinstance(item, str) else str(item.get("type"))
    kind = type(item)
    # A notebook's value may be of the class as it was before its cell was run again.
    same = [name for name, own in TRANSFORMS.items() if own is kind] or [
        name for name, own in TRANSFORMS.items() if attrs.has(own) and _identity(own) == _identity(kind)
    ]
    if not same:
        raise FieldError(
            "transforms",
            f'has a {kind.__name__}, which has no name. Put @transforms.register("NAME") above its attrs decorator.',
        )
    return same[0]


def fields_of(kind: Any) -> dict[str, Any]:
    """The type of each argument of a transform's class, by the argument's name."""
    fields = attrs.fields(attrs.resolve_types(kind)) if attrs.has(kind) else ()
    return {field.alias: field.type for field in fields if field.init}


def values_of(item: Any) -> dict[str, Any]:
    """The arguments of an item, in JSON's types. A name has none."""
    if isinstance(item, str | Mapping):
        return {} if isinstance(item, str) else {name: value for name, value in item.items() if name != "type"}
    types, fields = fields_of(type(item)), (field for field in attrs.fields(type(item)) if field.init)
    return {field.alias: _as_json(getattr(item, field.name), types[field.alias]) for field in fields}


def stored(item: Any) -> str | dict[str, Any]:
    return item if isinstance(item, str) else {"type": name_of(item), **values_of(item)}


def labels(items: Sequence[Any]) -> list[str]:
    """What each item is called in flags and diffs: its name, or its position if the name is there twice."""
    names = [label(name_of(item)) for item in items]
    return [name if names.count(name) == 1 else str(index) for index, name in enumerate(names)]


def label(name: str) -> str:
    return re.sub(r"\W", "_", name)


def check(items: Sequence[Any]) -> bool:
    """Raise a `FieldError` unless each value has a name, and fields that JSON can hold."""
    for item in (own for own in items if not isinstance(own, str)):
        where, values = f"transforms.{label(name_of(item))}", values_of(item)
        for name, annotation in fields_of(type(item)).items():
            if name == "type" or not is_storable(annotation) or attrs.has(annotation):
                raise FieldError(
                    f"{where}.{name}",
                    "cannot be stored as JSON. Annotate it as a bool, int, float, str or Literal of texts, or as a "
                    "tuple[T, ...] of one of these, and do not call it type.",
                )
            if not conforms(tuple(value) if isinstance(value := values[name], list) else value, annotation):
                raise FieldError(f"{where}.{name}", f"must be {describe(annotation)}, not {value!r}.")
    return True


def _as_json(value: Any, annotation: Any) -> Any:
    """1 and 1.0 are one config."""
    if isinstance(value, tuple | list):
        return [_as_json(item, annotation) for item in value]
    value = value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value
    return float(value) if type(value) is int and "float" in str(annotation) else value


def _identity(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__
