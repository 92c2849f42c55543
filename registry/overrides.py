"""Reads overrides of a config's fields, from a command line or from a sweep.

tyro turns words into typed values, as it does for openpi. This module adds the spellings of Hydra and of wandb's
agent, and reports all mistakes at once.
"""

import ast
import json
import re
import shlex
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_origin

import attrs
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from registry import peers
from registry.flat import declarations, declared_fields, section_paths, sections, with_values
from registry.schema import ConfigError, TrainConfig
from registry.schema.data import transforms
from registry.schema.fields import describe, is_storable, list_type, members
from registry.schema.kinds import Kind, kinds, until_next_kind
from robots import catalog
from robots.errors import Findings, did_you_mean
from robots.files import read_json
from robots.named import TRANSFORMS
from robots.spec import Robot

ALIASES = {
    "data.extra_delta_transform": "data.use_delta_joint_actions",
    "pytorch_weight_path": "weight_loader.params_path",
    "pytorch_training_precision": "model.dtype",
}
"""openpi's other names for our fields."""

_ASSIGNMENT = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=")
_MULTIRUN = ("-m", "--multirun")
_SECTION = dict[str, Any]  # what a whole section takes, as wandb passes nested parameters


def override(config: TrainConfig, args: Sequence[str]) -> TrainConfig:
    """A copy of `config` with command-line overrides, such as `["--batch-size", "64", "seed=1"]`, applied."""
    findings = Findings(ConfigError)
    values = parse(args, findings, base=config)
    with findings.check():
        config = with_values(config, as_meant_for(config, values))
    findings.raise_if_any()
    return config


def parse(
    args: Sequence[str],
    findings: Findings,
    switches: Iterable[str] = (),
    notes: list[str] | None = None,
    base: TrainConfig | None = None,
) -> dict[str, Any]:
    """Read a command line into values by dotted path. The last of repeated ones wins.

    Args:
        findings: Receives each word that is not understood.
        switches: Names of boolean options that belong to the command and not to the config.
        notes: Receives what became of verl's and RLinf's overrides. Ours win over those.
        base: The config that is overridden. Flags are read against its kinds, or those that `--model.type` and the
            like choose instead.
    """
    translated = peers.translate(args, findings)
    if notes is not None:
        notes += translated.notes
    flags = _Flags(switches, _parse_words(translated.other_words, _Flags(switches), Findings()), base)
    return _read_values(translated.values, flags, findings) | _parse_words(translated.other_words, flags, findings)


def read_values(
    given: Mapping[str, Any], findings: Findings, switches: Iterable[str] = (), base: TrainConfig | None = None
) -> dict[str, Any]:
    """Read overrides by dotted path from a mapping, which may be nested and may use any spelling of a field's name.

    Text is read as on the command line, since YAML and wandb hand over `1e-4` and `None` as text.
    """
    flags = _Flags(switches, _read_values(given, _Flags(switches), Findings()), base)
    return _read_values(given, flags, findings)


def as_meant_for(config: TrainConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides as the config's algorithm and data take them. For a language model, the batch is the prompts."""
    return config.data.read_overrides(config.algorithm.read_overrides(values))


def flag(path: str) -> str:
    return "--" + path.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """The words, ready for a shell, that set the values at their dotted paths."""

    def text(value: Any) -> str:
        return str(value) if isinstance(value, str | None) else json.dumps(value, separators=(",", ":"))

    return " ".join(f"{flag(path)}={shlex.quote(text(value))}" for path, value in values.items())


@until_next_kind
def value_types(chosen: tuple[tuple[str, str], ...] = ()) -> dict[str, Any]:
    """The type that each field's flag takes. A section's `type` takes the tag of any kind that the section may be.

    Args:
        chosen: Sections with their tags. Where kinds give one field different types, the chosen kind's counts.
    """
    fields, tags, types = declared_fields(), dict(chosen), dict[str, Any]()
    for path, field in fields.items():
        if path.endswith(".type"):
            types[path] = Literal[tuple(kinds(fields[path.removesuffix(".type")].type))]
        elif own := declarations()[path].get(tags.get(path.rpartition(".")[0], "")):
            types |= {} if sections(own) else {path: own.type}
        elif not sections(field) and path not in ("name", "description"):
            may_be_none = any(other.type == field.type | None for other in declarations()[path].values())  # type: ignore[operator]
            types[path] = field.type | None if may_be_none else field.type  # type: ignore[operator]
    return types | {transforms.PATH: tuple[str, ...]}


class _Flags(dict[str, Any]):
    """The type that each flag takes, by dotted path.

    Args:
        values: A first reading of the overrides, which tells the kinds and the transforms that they choose.

    Attributes:
        suggested: The flags without those of kinds that were not chosen.
    """

    def __init__(
        self, switches: Iterable[str], values: Mapping[str, Any] | None = None, base: TrainConfig | None = None
    ) -> None:
        chosen = _chosen_kinds(values or {}, base)
        own = (values or {}).get(transforms.PATH, base.data.own_transforms if base else ())
        types = value_types(chosen) | _transform_flags(own if isinstance(own, list | tuple) else ())
        aliases = {alias: types[path] for alias, path in ALIASES.items()}
        super().__init__(dict.fromkeys(section_paths(), _SECTION) | types | aliases | dict.fromkeys(switches, bool))
        foreign = [
            path
            for path, fields in declarations().items()
            if (name := dict(chosen).get(path.rpartition(".")[0])) and name not in fields
        ]
        self.suggested = [path for path in self if path not in foreign and path.rpartition(".")[0] not in foreign]


def _transform_flags(items: Sequence[Any]) -> dict[str, Any]:
    """The types of the fields of all registered transforms by their names, and of `items` by their positions too."""
    names = {transforms.label(name): name for name in TRANSFORMS} | {
        str(index): transforms.name_of(item) for index, item in enumerate(items)
    }
    return {
        f"{transforms.PATH}.{label}.{field}": annotation
        for label, name in names.items()
        for field, annotation in transforms.fields_of(TRANSFORMS.get(name)).items()
        if is_storable(annotation)
    }


def _chosen_kinds(values: Mapping[str, Any], base: TrainConfig | None) -> tuple[tuple[str, str], ...]:
    """Each section's tag: the one among the overrides, or else that of `base`."""
    sections = attrs.asdict(base, recurse=False) if base else {}
    tags = {path: section.type for path, section in sections.items() if isinstance(section, Kind)}
    tags |= {path.removesuffix(".type"): str(name) for path, name in values.items() if path.endswith(".type")}
    return tuple(tags.items())


def _parse_words(args: Sequence[str], flags: _Flags, findings: Findings) -> dict[str, Any]:
    words, values = deque(args), dict[str, Any]()
    while words:
        with findings.check():
            values |= _read_values(_next_overrides(words, flags), flags, findings)
    return values


def _read_values(given: Mapping[str, Any], flags: _Flags, findings: Findings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in given.items():
        path = str(name).replace("-", "_")
        with findings.check():
            if isinstance(value, dict) and f"{path}.".startswith(f"{transforms.PATH}.") and path.count(".") < 3:
                values |= _read_values({f"{path}.{key}": item for key, item in value.items()}, flags, findings)
                continue
            if path not in flags:
                raise ConfigError(f"{name} is not a field.{_suggestion(path, flags.suggested)}")
            if isinstance(value, str):
                value = _read(name, [value], flags[path])
            if flags[path] is not _SECTION:
                values[ALIASES.get(path, path)] = value
            elif isinstance(value, dict):
                values |= _read_values({f"{path}.{key}": item for key, item in value.items()}, flags, findings)
            else:
                raise ConfigError(f"{name} is a section.{_suggestion(path, flags.suggested)}")
    return values


def _next_overrides(words: deque[str], types: _Flags) -> Mapping[str, Any]:
    """Take one flag with its value, or one JSON object, off the front of `words`."""
    word = words.popleft()
    if _is_json(word):
        given = _read("A word that starts with {", [word], _SECTION) if word[0] == "{" else read_json(Path(word))
        if not isinstance(given, dict):
            raise ConfigError(f"{word} must be a JSON object of overrides.")
        return given
    if word in _MULTIRUN:
        raise ConfigError(f"{word} is Hydra's. Use `trainbook sweep NAME --seeds 0 1 --vary FIELD=A,B`.")
    if not _starts_override(word):
        raise ConfigError(f"{word!r} belongs to no flag. Write overrides as --field value, and quote text with spaces.")
    spelling, equals, attached = word.partition("=")
    path = spelling.removeprefix("--").lstrip("+").replace("-", "_")

    positive = re.sub(r"(^|\.)no_", r"\1", path, count=1)
    if path not in types and types.get(positive) is bool:
        if equals:
            raise ConfigError(f"{spelling} takes no value. Write it alone, or write {flag(positive)}=False.")
        return {positive: False}

    annotation = types.get(path)
    texts = [attached] if equals else _take_values(words, annotation)
    if annotation is None:
        raise ConfigError(f"{spelling} is not a flag.{_suggestion(path, types.suggested)}")
    if annotation is _SECTION and not (texts and texts[0].startswith("{")):
        raise ConfigError(f"{spelling} is a section.{_suggestion(path, types.suggested)}")
    if not texts and not list_type(annotation):
        raise ConfigError(f"{spelling} needs a value: {describe(annotation)}.")
    return {path: _read(spelling, texts, annotation)}


def _take_values(words: deque[str], annotation: Any) -> list[str]:
    """The words that belong to a flag. An unknown flag takes all up to the next, so that it is one mistake."""
    if annotation is bool:
        return [words.popleft() if words and not _starts_override(words[0]) else "True"]
    if annotation is not None and not list_type(annotation):
        return [words.popleft()] if words and not words[0].startswith("--") else []
    texts = []
    while words and not _starts_override(words[0]):
        texts.append(words.popleft())
    return texts


def _starts_override(word: str) -> bool:
    return word.startswith("--") or word in _MULTIRUN or _ASSIGNMENT.match(word) is not None or _is_json(word)


def _is_json(word: str) -> bool:
    """Whether a word is JSON overrides, as wandb passes them: `${args_json}`, or the path `${args_json_file}`."""
    return word.startswith("{") or (word.endswith(".json") and not (word.startswith("--") or _ASSIGNMENT.match(word)))


def _suggestion(path: str, known: Iterable[str]) -> str:
    """A hint for an unknown flag.

    Flags that only lack their section, or lie inside the named one, win over look-alikes.
    """
    related = [flag(other) for other in known if other.endswith(f".{path}") or other.startswith(f"{path}.")]
    if related:
        return f" Did you mean {' or '.join(related)}?"
    is_a_peers = path.partition(".")[0] in ("actor_rollout_ref", "trainer", "actor", "runner", "rollout", "env")
    near = did_you_mean(path, peers.TABLE) if is_a_peers else did_you_mean(flag(path), map(flag, known))
    return near or " See --help."


def _read(spelling: str, texts: list[str], annotation: Any) -> Any:
    if list_type(annotation) not in (None, annotation):  # a list, or None
        return None if texts == ["None"] else _read(spelling, texts, list_type(annotation))
    reader = own_reader(annotation) or ConstructorRegistry.get_primitive_spec(PrimitiveTypeInfo.make(annotation, set()))
    assert isinstance(reader, PrimitiveConstructorSpec), f"tyro cannot read {annotation}"
    try:
        words = [texts[0].capitalize()] if annotation is bool else texts
        if get_origin(annotation) is tuple and texts and texts[0].startswith(("[", "(")):
            words = _list_items(" ".join(texts))
        if reader.choices is not None and not set(words) <= set(reader.choices):
            raise ValueError(words)
        return reader.instance_from_str(words)
    except (RecursionError, TypeError, ValueError):
        raise ConfigError(f"{spelling} must be {describe(annotation)}, not {' '.join(texts)!r:.200}.") from None


def _list_items(text: str) -> list[str]:
    """The items of `[1, 2]`, `('a', 'b')` or `[a,b]`, as words."""
    if text[0] + text[-1] not in ("[]", "()"):
        raise ValueError(text)
    try:
        return [str(item) for item in ast.literal_eval(f"[{text[1:-1]}]")]
    except (ValueError, SyntaxError):
        return [item.strip() for item in text[1:-1].split(",")]


def own_reader(annotation: Any) -> PrimitiveConstructorSpec | None:
    """tyro's reader for a robot or a JSON object, which it would otherwise spread over many flags.

    None for other types.
    """
    if Robot in members(annotation):
        return PrimitiveConstructorSpec(
            nargs=1,
            metavar="{" + ",".join(["None", *catalog.names()]) + "}",
            instance_from_str=lambda texts: _literal(texts[0]) if texts[0].startswith(("{", "None")) else texts[0],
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
    """Parse JSON, or the same value in Python's spelling."""
    try:
        return json.loads(text)
    except ValueError:
        try:
            return ast.literal_eval(text)
        except SyntaxError as error:
            raise ValueError(text) from error
