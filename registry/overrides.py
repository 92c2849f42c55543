"""Command-line overrides.

tyro turns words into typed values, as it does for openpi. This module adds the spellings of Hydra and
of wandb's agent, and reports all mistakes at once.
"""

import ast
import json
import re
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_origin

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from registry.flat import declared_fields, sections, with_values
from registry.schema import ConfigError, TrainConfig
from registry.schema.fields import describe, members
from registry.serialization import kinds
from robots import catalog
from robots.errors import Findings, did_you_mean
from robots.spec import Robot

ALIASES = {
    "data.extra_delta_transform": "data.use_delta_joint_actions",
    "pytorch_training_precision": "model.dtype",
}
"""openpi's other names for our fields."""

_ASSIGNMENT = re.compile(r"[A-Za-z_][\w.-]*=")
FIXED = ("name", "description")
"""Fields that describe the entry itself, and have no flag."""


def override(config: TrainConfig, args: Sequence[str]) -> TrainConfig:
    """A copy of `config` with command-line overrides, such as `["--batch-size", "64", "seed=1"]`, applied."""
    findings = Findings(ConfigError)
    return apply(config, parse(args, findings), findings)


def apply(config: TrainConfig, values: dict[str, Any], findings: Findings) -> TrainConfig:
    """Set the values that `parse` understood, and raise what is wrong with them along with what it found."""
    with findings.check():
        config = with_values(config, values)
    findings.raise_if_any()
    return config


def parse(args: Sequence[str], findings: Findings, switches: Iterable[str] = ()) -> dict[str, Any]:
    """Read overrides into values by dotted path. The last of repeated ones wins.

    Args:
        args: The words of a command line.
        findings: Receives each word that is not understood.
        switches: Names of boolean options that belong to the command and not to the config.
    """
    types = {
        path: value_type(path) for path, field in declared_fields().items() if not (sections(field) or path in FIXED)
    }
    types |= {alias: types[path] for alias, path in ALIASES.items()} | dict.fromkeys(switches, bool)
    words = deque(args)
    values = {}
    while words:
        with findings.check():
            path, value = _next_override(words, types)
            values[ALIASES.get(path, path)] = value
    return values


def flag(path: str) -> str:
    return "--" + path.replace("_", "-")


def value_type(path: str) -> Any:
    """What a flag takes. A section's `type` takes the tag of any kind that the section may be."""
    parent, _, name = path.rpartition(".")
    if name == "type":
        return Literal[tuple(kinds(declared_fields()[parent].type))]
    return declared_fields()[path].type


def _next_override(words: deque[str], types: dict[str, Any]) -> tuple[str, Any]:
    """Take one flag and its values off the front of `words`."""
    word = words.popleft()
    if not _starts_override(word):
        raise ConfigError(f"{word!r} belongs to no flag. Write overrides as --field value, and quote text with spaces.")
    spelling, equals, attached = word.partition("=")
    path = spelling.removeprefix("--").replace("-", "_")

    positive = re.sub(r"(^|\.)no_", r"\1", path, count=1)
    if path not in types and types.get(positive) is bool:
        if equals:
            raise ConfigError(f"{spelling} takes no value. Write it alone, or write {flag(positive)}=False.")
        return positive, False

    annotation = types.get(path)
    if equals:
        texts = [attached]
    elif annotation is None or get_origin(annotation) is tuple:
        texts = []
        while words and not _starts_override(words[0]):
            texts.append(words.popleft())
    elif annotation is bool:
        texts = [words.popleft() if words and not _starts_override(words[0]) else "True"]
    elif words and not words[0].startswith("--"):
        texts = [words.popleft()]
    else:
        raise ConfigError(f"{spelling} needs a value: {describe(annotation)}.")

    if annotation is None:
        raise ConfigError(f"{spelling} is not a flag.{_suggestion(path, types)}")
    try:
        return path, _read(texts, annotation)
    except ValueError:
        raise ConfigError(f"{spelling} must be {describe(annotation)}, not {' '.join(texts)!r}.") from None


def _starts_override(word: str) -> bool:
    return word.startswith("--") or _ASSIGNMENT.match(word) is not None


def _suggestion(path: str, known: Iterable[str]) -> str:
    """Prefer flags that only lack their section, or lie inside the named one, to those that look alike."""
    related = [flag(other) for other in known if other.endswith(f".{path}") or other.startswith(f"{path}.")]
    if related:
        return f" Did you mean {' or '.join(related)}?"
    return did_you_mean(flag(path), map(flag, known)) or " See --help."


def _read(texts: list[str], annotation: Any) -> Any:
    if annotation is bool:
        texts = [texts[0].capitalize()]
    elif get_origin(annotation) is tuple and len(texts) >= 1 and texts[0].startswith(("[", "(")):
        texts = _list_items(" ".join(texts))
    reader = own_reader(annotation) or ConstructorRegistry.get_primitive_spec(PrimitiveTypeInfo.make(annotation, set()))
    assert isinstance(reader, PrimitiveConstructorSpec), f"tyro cannot read {annotation}"
    if reader.choices is not None and not set(texts) <= set(reader.choices):
        raise ValueError(texts)
    return reader.instance_from_str(texts)


def _list_items(text: str) -> list[str]:
    """The items of `[1, 2]`, `('a', 'b')` or `[a,b]`, as words."""
    if text[0] + text[-1] not in ("[]", "()"):
        raise ValueError(text)
    try:
        return [str(item) for item in ast.literal_eval(f"[{text[1:-1]}]")]
    except (ValueError, SyntaxError):
        return [item.strip() for item in text[1:-1].split(",")]


def own_reader(annotation: Any) -> PrimitiveConstructorSpec | None:
    """How to read the two types that tyro would otherwise spread over many flags."""
    if Robot in members(annotation):
        return PrimitiveConstructorSpec(
            nargs=1,
            metavar="{" + ",".join(["None", *catalog.names()]) + "}",
            instance_from_str=lambda texts: None if texts == ["None"] else texts[0],
            is_instance=lambda value: value is None or isinstance(value, Robot),
            str_from_instance=lambda robot: [robot.name if robot else "None"],
        )
    if any(get_origin(member) is dict for member in members(annotation)):
        return PrimitiveConstructorSpec(
            nargs=1,
            metavar="JSON",
            instance_from_str=lambda texts: _literal(texts[0]),
            is_instance=lambda value: value is None or isinstance(value, dict),
            str_from_instance=lambda value: [json.dumps(value)],
        )
    return None


def _literal(text: str) -> Any:
    """JSON, or the same in Python's spelling."""
    try:
        return json.loads(text)
    except ValueError:
        try:
            return ast.literal_eval(text)
        except SyntaxError as error:
            raise ValueError(text) from error
