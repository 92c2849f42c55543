"""Writes configs as JSON, and reads them back. Reading is strict: nothing is converted, dropped or guessed."""

import copy
import json
from collections.abc import Iterator, Mapping
from types import GenericAlias
from typing import Any, Literal, get_args, get_origin

import attrs
import cattrs

from registry import lookup
from registry.schema import ConfigError, TrainConfig
from registry.schema.data import transforms
from registry.schema.data.lerobot import TINY_EXPERT_EPISODES, records_expert
from registry.schema.fields import FieldError, conforms, describe, members
from registry.schema.kinds import Kind, until_next_kind
from robots import catalog
from robots.errors import UserError, did_you_mean
from robots.named import LIST_THE_FILE, TRANSFORMS
from robots.spec import Robot

DERIVED = "derived"
"""The key under which `trainbook show` adds what follows from a config. Reading ignores it."""

_DEEPEST = 100
_DEFAULT_KINDS = {field.type: field.default for field in attrs.fields(TrainConfig) if isinstance(field.default, Kind)}


def to_dict(config: TrainConfig) -> dict[str, Any]:
    """The config's fields, nested as in Python, in JSON's types."""
    return _converter().unstructure(config)


def from_dict(fields: Mapping[str, Any]) -> TrainConfig:
    """Build a config from nested fields. Fields that are left out take their defaults."""
    check_depth(fields)
    if isinstance(fields, Mapping):
        fields = {name: value for name, value in fields.items() if name != DERIVED}
        if unknown_kinds(fields):
            lookup.load_user_configs()
        fields = _migrated(fields)
    try:
        return _converter().structure(fields, TrainConfig)
    except (cattrs.BaseValidationError, UserError, _MismatchError) as error:
        raise ConfigError(*_problems(error, ())) from None


def check_depth(value: Any) -> None:
    """Refuse a value that is nested so deeply that copying or printing it would exhaust Python's stack."""
    level = [value]
    for _ in range(_DEEPEST):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in nested for inner in items]):
            return
    raise ConfigError(f"A value of the config is nested over {_DEEPEST} levels deep. Flatten it.")


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 had no `data.expert_episodes`, and took their number from the config's name."""
    data = fields.get("data")
    if str(fields.get("name")).endswith(".tiny") and isinstance(data, Mapping) and records_expert(data.get("repo_id")):
        is_lerobot = data.get("type", "lerobot") == "lerobot"
        return {**fields, "data": {"expert_episodes": TINY_EXPERT_EPISODES, **data}} if is_lerobot else fields
    return fields


def unknown_kinds(fields: Mapping[str, Any]) -> list[str]:
    """The tags in a config's nested fields that nobody has registered: of its sections, and of transforms' values."""
    tags = [
        tag
        for field in attrs.fields(TrainConfig)
        if isinstance(field.default, Kind) and isinstance(section := fields.get(field.name), Mapping)
        if (tag := str(section.get("type", field.default.type))) not in field.default.registered
    ]
    items = data.get("transforms") if isinstance(data := fields.get("data"), Mapping) else None
    values = [item for item in items if isinstance(item, Mapping)] if isinstance(items, list) else []
    return tags + [name for name in map(transforms.name_of, values) if name not in TRANSFORMS]


def to_json(config: TrainConfig) -> str:
    """The config as the text of a `config.json`."""
    return json.dumps(to_dict(config), indent=2, ensure_ascii=False) + "\n"


def from_json(text: str) -> TrainConfig:
    """Build a config from the text of a `config.json`."""
    try:
        return from_dict(json.loads(text.removeprefix("\ufeff")))
    except json.JSONDecodeError as error:
        raise ConfigError(f"The config is not valid JSON at line {error.lineno}: {error.msg}.") from None
    except RecursionError:
        raise ConfigError(f"The config is nested over {_DEEPEST} levels deep. Flatten it.") from None


class _MismatchError(Exception):
    """A value of the wrong type. Its path is added on the way out."""

    def __init__(self, value: Any, expected: str) -> None:
        super().__init__(f"must be {expected}, not {value!r}.")


@until_next_kind
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=True, unstruct_collection_overrides={tuple: list})

    def is_plain(annotation: Any) -> bool:
        origins = [get_origin(member) or member for member in members(annotation)]
        return all(origin in (bool, int, float, str, dict, Literal, type(None)) for origin in origins)

    def plain(value: Any, annotation: Any) -> Any:
        if not conforms(value, annotation):
            raise _MismatchError(value, describe(annotation))
        return float(value) if value is not None and float in members(annotation) else copy.deepcopy(value)

    def sequence(value: Any, annotation: Any) -> tuple:
        if not isinstance(value, list | tuple):
            raise _MismatchError(value, describe(annotation))
        as_list: Any = GenericAlias(list, get_args(annotation)[0])
        return tuple(converter.structure(value, as_list))

    def section(cls: type) -> Any:
        structure: Any = converter.gen_structure_attrs_fromdict(cls)

        def checked(value: Any, _: Any) -> Any:
            if cls is Robot and isinstance(value, str):
                return catalog.get(value)
            if not isinstance(value, Mapping):
                raise _MismatchError(value, "a JSON object")
            return structure(value, cls)

        return checked

    def any_kind(value: Any, base: type[Kind]) -> Any:
        name = value.get("type", _DEFAULT_KINDS[base].type) if isinstance(value, Mapping) else _DEFAULT_KINDS[base].type
        if not isinstance(name, str):
            raise FieldError("type", f"must be {' or '.join(map(repr, base.registered))}, not {name!r}.")
        chosen: Any = base.named(name)
        return converter.structure(value, chosen)

    def transform(value: Any, _: Any) -> Any:
        if isinstance(value, str) or attrs.has(type(value)):
            return value
        if not (isinstance(value, Mapping) and "type" in value):
            raise _MismatchError(value, "a name, or a JSON object with a type")
        kind, given = TRANSFORMS.find(transforms.name_of(value), LIST_THE_FILE), transforms.values_of(value)
        types, arguments = transforms.fields_of(kind), {}
        for name, item in given.items():
            if name not in types:
                raise UserError(f"{kind.__name__} has no field {name}.{did_you_mean(name, types)}")
            if not conforms(tuple(item) if isinstance(item, list) else item, types[name]):
                raise FieldError(name, f"must be {describe(types[name])}, not {item!r}.")
            arguments[name] = converter.structure(item, types[name])
        return kind(**arguments) if attrs.has(kind) else value["type"]

    for scalar in (bool, int, float, str):
        converter.register_structure_hook(scalar, plain)
    converter.register_structure_hook_func(is_plain, plain)
    converter.register_structure_hook_func(lambda annotation: get_origin(annotation) is tuple, sequence)
    converter.register_structure_hook_factory(attrs.has, section)
    converter.register_structure_hook_func(_DEFAULT_KINDS.__contains__, any_kind)
    converter.register_structure_hook(transforms.Choice, transform)
    converter.register_unstructure_hook(transforms.Choice, transforms.stored)
    converter.register_unstructure_hook_func(_DEFAULT_KINDS.__contains__, converter.unstructure)  # by its own class
    converter.register_unstructure_hook_func(lambda annotation: get_origin(annotation) is dict, copy.deepcopy)
    converter.register_unstructure_hook(float, lambda value: value + 0.0)  # 1 and 1.0 are one config, as are 0 and -0.0
    return converter


def _problems(error: BaseException, path: tuple[str, ...]) -> Iterator[str]:
    """Turn cattrs' tree of exceptions into sentences that start with a dotted path."""
    if isinstance(error, cattrs.ClassValidationError | cattrs.IterableValidationError):
        located, others = error.group_exceptions()
        for inner, note in located:
            step = note.name if isinstance(note, cattrs.AttributeValidationNote) else note.index
            yield from _problems(inner, (*path, str(step)))
        for inner in others:
            yield from _problems(inner, path)
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        for key in sorted(map(str, error.extra_fields)):
            hint = did_you_mean(key, attrs.fields_dict(error.cl))
            yield f"{'.'.join((*path, key))} is not a field of {error.cl.__name__}.{hint}"
    elif isinstance(error, FieldError):
        yield f"{'.'.join((*path, error.field))} {error.complaint}"
    elif isinstance(error, KeyError):
        yield f"{'.'.join(path)} is required."
    else:
        separator = " " if isinstance(error, _MismatchError) else ": "
        yield f"{'.'.join(path) or 'The config'}{separator}{error}"
