"""The flat form of a config, `dotted.path: value`, which overrides, snapshots, diffs, sweeps and wandb share."""

import copy
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from registry.schema import ConfigError, TrainConfig
from registry.schema.fields import members
from registry.serialization import from_dict, kinds, to_dict
from robots.spec import Robot

Flat = dict[str, Any]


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


def affects_results(path: str) -> bool:
    """A field that this release does not know, from an old snapshot, is taken to."""
    field = declared_fields().get(path)
    return field is None or field.metadata["affects_results"]


def flatten(config: TrainConfig) -> Flat:
    """The config's values in JSON's types, sorted by dotted path. Each path is also a flag."""

    def walk(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            if prefix + name in section_paths():
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(sorted(walk(to_dict(config), "")))


def fingerprint(config: TrainConfig) -> str:
    """16 hex digits that stand for the fields that affect results: the same in any process, on any machine."""
    return flat_fingerprint(flatten(config))


def flat_fingerprint(flat: Flat) -> str:
    # Without the unset ones, so that a new optional field changes no fingerprint.
    deciding = {path: value for path, value in flat.items() if affects_results(path) and value is not None}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def section_paths() -> frozenset[str]:
    return frozenset(path for path, field in declared_fields().items() if sections(field))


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
        section[name] = copy.deepcopy(values[path])
    return from_dict(fields)


def _drop_foreign_fields(section: dict[str, Any], kind: type | None) -> None:
    if kind is not None:
        for name in section.keys() - attrs.fields_dict(kind).keys():
            del section[name]
