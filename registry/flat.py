"""The flat form of a config, `dotted.path: value`, which overrides, snapshots, diffs, sweeps and wandb share."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from registry import lookup
from registry.schema import ConfigError, TrainConfig
from registry.schema.data import transforms
from registry.schema.fields import conforms, members
from registry.schema.kinds import Kind, kinds, until_next_kind
from registry.serialization import check_depth, from_dict, to_dict, unknown_kinds
from robots.errors import did_you_mean
from robots.spec import Robot

Flat = dict[str, Any]

CODE = "code."
"""Starts the paths under which snapshots and diffs have digests of the user's code. They are in no fingerprint."""

_KINDS = ("model", "data", "algorithm", "lr_schedule")
_left_out: dict[tuple[Any, ...], Flat] = {}


@until_next_kind
def declarations() -> dict[str, dict[str | None, attrs.Attribute]]:
    """Every field that a config can have, sections too: by dotted path, and by the tag of the class that has it."""
    found: dict[str, dict[str | None, attrs.Attribute]] = {}

    def walk(cls: type, prefix: str) -> None:
        fields = attrs.fields_dict(cls)
        for field in fields.values():
            found.setdefault(prefix + field.name, {})[fields["type"].default if "type" in fields else None] = field
            for section in sections(field):
                walk(section, f"{prefix}{field.name}.")

    walk(TrainConfig, "")
    return found


@until_next_kind
def declared_fields() -> dict[str, attrs.Attribute]:
    """The first declaration of each field, by dotted path."""
    return {path: next(iter(fields.values())) for path, fields in declarations().items()}


def sections(field: attrs.Attribute) -> list[type]:
    """The classes of settings that a field may hold. A robot is a value: it is named or replaced as a whole."""
    return [*kinds(field.type).values()] or [cls for cls in members(field.type) if attrs.has(cls) and cls is not Robot]


def affects_results(path: str, flat: Flat | None = None) -> bool:
    """Whether the field at `path` affects results: in the config `flat` if that is given, or else in any config.

    A field that is not known counts as affecting them: one of an old snapshot, or one of a kind whose code is not here.
    """
    fields, parent = declarations().get(path, {}), path.rpartition(".")[0]
    name = flat.get(f"{parent}.type") if flat else None
    if not fields or (name is not None and name not in declarations().get(f"{parent}.type", ())):
        return True
    own = fields.get(name)
    return any(field.metadata["affects_results"] for field in ([own] if own else fields.values()))


def flatten(config: TrainConfig) -> Flat:
    """The config's values in JSON's types, sorted by dotted path. Each path is also a flag."""
    return dict(sorted(_walk(to_dict(config), "")))


def flatten_stored(fields: Mapping[str, Any]) -> Flat:
    """The flat form of what a `config.json` holds, also where the code of a user's kind is not here."""
    if isinstance(fields, Mapping) and unknown_kinds(fields):
        lookup.load_user_configs()
        if unknown_kinds(fields):
            return dict(sorted(_walk(fields, "")))
    return flatten(from_dict(fields))


def flatten_trusted(fields: Mapping[str, Any]) -> Flat:
    """`flatten_stored` for many configs that trainbook wrote. Only the first with each set of fields is checked."""
    flat = dict(_walk(fields, ""))
    shape = (*flat, *(str(flat.get(f"{path}.type")) for path in _KINDS), flat.get("name"), flat.get("data.repo_id"))
    if shape not in _left_out:
        _left_out[shape] = {path: value for path, value in flatten_stored(fields).items() if path not in flat}
    return flat | _left_out[shape]


def _walk(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and prefix + name in section_paths():
            yield from _walk(value, f"{prefix}{name}.")
        elif prefix + name == transforms.PATH and isinstance(value, list):
            yield transforms.PATH, [transforms.name_of(item) for item in value]
            for label, item in zip(transforms.labels(value), value, strict=True):
                yield from (
                    (f"{transforms.PATH}.{label}.{key}", own) for key, own in transforms.values_of(item).items()
                )
        else:
            yield prefix + name, value


def fingerprint(config: TrainConfig) -> str:
    """A hash of the fields that affect results, as 16 hex digits. It is the same in any process, on any machine."""
    return flat_fingerprint(flatten(config))


def flat_fingerprint(flat: Flat) -> str:
    # Without the unset ones, so that a new optional field changes no fingerprint.
    deciding = {
        path: value
        for path, value in flat.items()
        if affects_results(path, flat) and value is not None and not path.startswith(CODE)
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


@until_next_kind
def section_paths() -> frozenset[str]:
    return frozenset(path for path, field in declared_fields().items() if sections(field))


def with_values(config: TrainConfig, values: Mapping[str, Any], *, follow: bool = True) -> TrainConfig:
    """A copy of `config` with values, in JSON's types, set at dotted paths.

    Changing a section's `type` keeps those of its fields that the new kind has too, unless their types differ. A
    variant of a kind, such as DAPO of GRPO, brings its own defaults to the fields that were at the old ones. A
    transform that stays in `data.transforms` keeps its fields too.

    Args:
        follow: Whether a field whose default depends on others follows them, if it is at that default now. So
            `model.pi05` brings pi0.5's token limit and its state in the prompt along.
    """
    check_depth(dict(values))
    fields = to_dict(config)
    for name, own in attrs.asdict(config, recurse=False).items() if follow else ():
        if isinstance(own, Kind):
            following = _following(own, values.get(f"{name}.type", own.type))
            fields[name] = {key: value for key, value in fields[name].items() if key not in following}
    # Sections first, then their kinds, then what is in them.
    for path in sorted(values, key=lambda path: (path.count("."), not path.endswith(".type"))):
        if f"{path}.".startswith(f"{transforms.PATH}.") and "transforms" in fields["data"]:
            fields["data"]["transforms"] = _with_transforms(fields["data"]["transforms"], path, values[path])
            continue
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


def _with_transforms(items: list[Any], path: str, value: Any) -> Any:
    """The stored items of `data.transforms`, after the whole list or one field of an item has been set."""
    if path == transforms.PATH:
        if not isinstance(value, list | tuple):
            return value
        left = list(items)

        def kept(item: Any) -> Any:
            same = [own for own in left if transforms.name_of(own) == item]
            return left.pop(left.index(same[0])) if same else item

        return [kept(item) for item in value]
    label, _, field = path.removeprefix(f"{transforms.PATH}.").partition(".")
    labels = transforms.labels(items)
    places = {word: index for index, own in enumerate(labels) for word in (own, str(index))}
    if label not in places or not field:
        raise ConfigError(
            f"{path} is no field of a transform of this config.{did_you_mean(label, labels)} It has: "
            f"{', '.join(labels) or 'none'}. One that is there twice goes by its position."
        )
    item = items[places[label]]
    changed = {"type": transforms.name_of(item), **transforms.values_of(item), field: copy.deepcopy(value)}
    return [changed if index == places[label] else own for index, own in enumerate(items)]


def _following(section: Any, tag: Any) -> list[str]:
    """The fields of a section that take their default anew when its `type` is `tag`."""
    fields, known = attrs.fields(type(section)), dict(section.registered)
    if tag == section.type:
        derived = (field for field in fields if getattr(field.default, "takes_self", False))
        return [field.name for field in derived if getattr(section, field.name) == field.default.factory(section)]
    is_variant = any(
        isinstance(section, base) and issubclass(known.get(str(tag), object), base) for base in known.values()
    )
    return [
        field.name
        for field in fields
        if is_variant and field.name != "type" and getattr(section, field.name) == field.default
    ]


def _drop_foreign_fields(section: dict[str, Any], kind: type | None) -> None:
    if kind is not None:
        fields, is_new = attrs.fields_dict(kind), section.get("type") != attrs.fields_dict(kind)["type"].default
        for name, value in list(section.items()):
            is_scalar = name != "type" and isinstance(value, int | float | str)
            if name not in fields or (is_new and is_scalar and not conforms(value, fields[name].type)):
                del section[name]
