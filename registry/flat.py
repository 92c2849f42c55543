"""The flat form of a config, `dotted.path: value`, which overrides and trackers share."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from registry.schema import ConfigError, TrainConfig
from registry.schema.fields import members
from registry.serialization import from_dict, kinds, to_dict
from robots.spec import Robot


@functools.cache
def declared_fields() -> dict[str, attrs.Attribute]:
    """Every field that a config can have, in any member of its unions, by dotted path. Sections are included."""

    def walk(cls: type, prefix: str) -> Iterator[tuple[str, attrs.Attribute]]:
        for field in attrs.fields(cls):
            yield prefix + field.name, field
            for section in sections(field):
                yield from walk(section, f"{prefix}{field.name}.")

    return dict(walk(TrainConfig, ""))


def sections(field: attrs.Attribute) -> list[type]:
    """The classes of settings that a field may hold. A robot is a value: it is named or replaced as a whole."""
    return [cls for cls in members(field.type) if attrs.has(cls) and cls is not Robot]


def flatten(config: TrainConfig) -> dict[str, Any]:
    """The config's values in JSON's types, sorted by dotted path."""

    def walk(instance: Any, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            if attrs.has(type(inner := getattr(instance, name))):
                yield from walk(inner, value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(sorted(walk(config, to_dict(config), "")))


def with_values(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """A copy of `config` with values, in JSON's types, set at dotted paths.

    Changing a section's `type` keeps those of its fields that the new kind has too.
    """
    fields = to_dict(config)
    # Sections first, then their kinds, then what is in them.
    for path in sorted(values, key=lambda path: (path.count("."), not path.endswith(".type"))):
        *parents, name = path.split(".")
        section = fields
        for depth, parent in enumerate(parents, 1):
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise ConfigError(f"{path} cannot be set: {'.'.join(parents[:depth])} is a value, not a section.")
        if name == "type" and (owner := declared_fields().get(".".join(parents))):
            _drop_foreign_fields(section, kinds(owner.type).get(str(values[path])))
        section[name] = values[path]
    return from_dict(fields)


def _drop_foreign_fields(section: dict[str, Any], kind: type | None) -> None:
    if kind is not None:
        for name in section.keys() - attrs.fields_dict(kind).keys():
            del section[name]
