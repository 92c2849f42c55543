"""Prints `--help`: every flag with its explanation and its current value, laid out by tyro."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import attrs
import tyro
from tyro.constructors import ConstructorRegistry

from registry.flat import sections
from registry.overrides import as_flags, own_reader, value_types
from registry.schema import TrainConfig
from registry.schema.data import transforms


def print_help(config: TrainConfig, program: str, description: str, switches: Mapping[str, str]) -> NoReturn:
    rules = ConstructorRegistry()
    rules.primitive_rule(lambda info: own_reader(info.type))
    own = [
        (name, Annotated[bool, tyro.conf.arg(help=text), tyro.conf.FlagCreatePairsOff], False)
        for name, text in switches.items()
    ]
    tyro.cli(_mirror(config, "", own), args=["--help"], prog=program, description=description, registry=rules)
    sys.exit(0)


def _mirror(section: Any, prefix: str, extra: list[Any]) -> type:
    """A dataclass with the section's fields. tyro would not read their help text from the attrs class."""
    fields = list(extra)
    for field in attrs.fields(type(section)):
        path, value = prefix + field.name, getattr(section, field.name)
        if sections(field):
            inner = _mirror(value, f"{path}.", [])
            fields.append((field.name, inner, dataclasses.field(default_factory=inner)))
        elif path in value_types():
            takes, text = value_types()[path] if field.name == "type" else field.type, field.metadata["help"]
            if path == transforms.PATH:
                takes, text = value_types()[path], " ".join([text, *_transform_flags(value)])
                value = tuple(map(transforms.name_of, value))
            annotation = Annotated[takes, tyro.conf.arg(help=text)]  # type: ignore[valid-type]
            fields.append((field.name, annotation, dataclasses.field(default_factory=lambda value=value: value)))  # type: ignore[misc]
    return dataclasses.make_dataclass(type(section).__name__, fields, namespace={"__doc__": type(section).__doc__})


def _transform_flags(items: Sequence[Any]) -> Iterator[str]:
    for label, item in zip(transforms.labels(items), items, strict=True):
        yield as_flags({f"{transforms.PATH}.{label}.{key}": own for key, own in transforms.values_of(item).items()})
