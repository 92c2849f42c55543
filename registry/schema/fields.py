"""How a config field is declared: with its help text, its checks, and whether it affects results."""

import math
import re
import types
import unicodedata
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import attrs

from robots.errors import UserError


class ConfigError(UserError):
    """A config, or an override of one, is not valid."""


class FieldError(ConfigError):
    """One field has an invalid value. A caller that knows the field's whole path can report the complaint under it."""

    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"{field} {complaint}")
        self.field = field
        self.complaint = complaint


@attrs.frozen
class Tagged:
    """The base of the sections for which a field accepts subclasses, provided that each has a tag of its own."""


class Rule(NamedTuple):
    """A condition on a field's value, and the words that finish "must be ..."."""

    holds: Callable[[Any], object]
    wording: str


POSITIVE = Rule(lambda value: value > 0, "greater than 0")
ALL_POSITIVE = Rule(lambda values: all(value > 0 for value in values), "numbers greater than 0")
NOT_NEGATIVE = Rule(lambda value: value >= 0, "0 or more")
ABOVE_ONE = Rule(lambda value: value > 1, "greater than 1")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
NOT_EMPTY = Rule(len, "non-empty")
FOLDER_NAME = Rule(
    # Many scripts write their vowels and accents as marks, which Python does not count as letters.
    lambda name: (
        re.fullmatch(r"\w[\w.,=+@ -]{0,199}", "".join(char for char in name if unicodedata.category(char)[0] != "M"))
        and len(name.encode()) <= 255
    ),
    "a folder name of at most 200 letters, digits and '._-,=+@ ', and 255 bytes, that starts with a letter or digit",
)
RELATIVE_PATH = Rule(
    lambda value: all(part not in ("", ".", "..") for part in value.split("/")), "a relative path without '..'"
)
PINS = Rule(
    lambda pins: all(
        re.fullmatch(r"(.+:)?[0-9a-fA-F]{64}", pin) and RELATIVE_PATH.holds(pin.removeprefix("./")) for pin in pins
    ),
    "SHA-256 digests of 64 hex digits, each alone or as FILE:DIGEST with a relative path",
)


def at_most(limit: int) -> Rule:
    """The rule that a number is at most `limit`."""
    return Rule(lambda value: value <= limit, f"at most {limit:,}")


def setting(default: Any, help: str, *rules: Rule, affects_results: bool = True, **options: Any) -> Any:
    """Declare a field of a config that affects results, with its default and the text that `--help` shows.

    Its value is checked against its annotation, and unless it is None against `rules`.
    """

    def validate(_: object, field: attrs.Attribute, value: Any) -> None:
        if isinstance(value, Tagged) and "type" not in vars(type(value)):
            name = type(value).__name__
            raise FieldError(field.name, f'is a {name}, which has no tag. Put @registry.kind("my_lab.NAME") above it.')
        if not conforms(value, field.type):
            raise FieldError(field.name, f"must be {describe(field.type)}, not {value!r}.")
        for rule in rules:
            if value is not None and not rule.holds(value):
                raise FieldError(field.name, f"must be {rule.wording}, not {value!r}.")

    metadata = {"help": help, "affects_results": affects_results}
    return attrs.field(default=default, validator=validate, converter=_freeze, metadata=metadata, **options)


def redefault(base: type, name: str, default: Any) -> Any:
    """Declare a field of `base` again in a subclass, with another default."""
    field = attrs.fields_dict(base)[name]
    return attrs.field(default=default, validator=field.validator, converter=field.converter, metadata=field.metadata)


def operational(default: Any, help: str, *rules: Rule, **options: Any) -> Any:
    """Declare a field of a config that changes how a run proceeds, and not what it computes."""
    return setting(default, help, *rules, affects_results=False, **options)


def tag(name: str) -> Any:
    """Declare the `type` field, which tells the members of a union apart in JSON and on the command line."""
    return setting(name, "Which kind this section is.", repr=False)


def members(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def list_type(annotation: Any) -> Any:
    """The `tuple[T, ...]` that a field takes, with or without None. None if it takes no list."""
    return next((option for option in members(annotation) if get_origin(option) is tuple), None)


def conforms(value: Any, annotation: Any) -> bool:
    """Whether `value` has the annotated type without being converted.

    A whole number counts as a float; nothing else converts.
    """
    if len(options := members(annotation)) > 1:
        return any(conforms(value, option) for option in options)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin is tuple:
        return isinstance(value, tuple) and all(conforms(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and _is_json(value)
    if annotation is float:
        return conforms(value, int) or (isinstance(value, float) and math.isfinite(value))
    if annotation is int:
        return type(value) is int and abs(value) < 2**63
    if annotation is attrs.AttrsInstance:
        return attrs.has(type(value))
    if issubclass(annotation, Tagged):
        return isinstance(value, annotation)
    return type(value) is annotation  # a subclass would lose its own fields in JSON


def is_storable(annotation: Any) -> bool:
    """Whether a kind's field can have the annotated type: one that JSON holds and a flag can set, or a section."""

    def is_plain(kind: Any) -> bool:
        is_choice = get_origin(kind) is Literal and all(isinstance(choice, str) for choice in get_args(kind))
        return is_choice or kind in (bool, int, float, str, str | attrs.AttrsInstance)

    first, *others = [option for option in members(annotation) if option is not types.NoneType] or [None]
    if get_origin(first) is tuple:
        return not others and get_args(first)[1:] == (...,) and is_plain(get_args(first)[0])
    is_ours = attrs.has(first) and first.__module__.startswith(("registry.", "robots."))
    return not others and (is_ours or is_plain(first))


def describe(annotation: Any) -> str:
    """The words for a type that finish "must be ..."."""
    if len(options := members(annotation)) > 1:
        return " or ".join(map(describe, options))
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        return f"a list, each item {describe(arguments[0])}"
    plain = {
        bool: "True or False",
        int: "a whole number",
        float: "a finite number",
        str: "text",
        dict: "a JSON object",
        types.NoneType: "None",
        attrs.AttrsInstance: "a value of an attrs class",
    }
    return plain.get(origin or annotation) or f"a {annotation.__name__}"


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return conforms(value, str | bool | float | None)


def _freeze(value: Any) -> Any:
    """Accept the usual Python spellings of a tuple and of a path."""
    if isinstance(value, list):
        return tuple(value)
    return value.__fspath__() if hasattr(value, "__fspath__") else value
