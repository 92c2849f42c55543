"""Translates the overrides of verl and RLinf, the "peers", into trainbook's."""

import fnmatch
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from registry.flat import declared_fields
from registry.peers import rlinf, verl
from registry.peers.rules import Given, Rule
from registry.schema import ConfigError
from robots.errors import Findings, did_you_mean

TABLE = verl.TABLE | rlinf.TABLE

_IGNORED = {pattern: note for note, patterns in verl.IGNORED.items() for pattern in patterns}
_VERLS_SECTIONS = (
    "actor_rollout_ref.",
    "trainer.",
    "reward.",
    "custom_reward_function.",
    "algorithm.rollout_correction.",
)


class Translation(NamedTuple):
    """The peers' overrides, translated.

    `values` are by our paths, and may still be text. `notes` say what became of each override.
    """

    values: dict[str, Any]
    notes: list[str]
    other_words: list[str]


def translate(words: Sequence[str], findings: Findings) -> Translation:
    typed, others = {}, []
    for word in words:
        name, equals, text = word.lstrip("+").removeprefix("--").partition("=")
        # A user's kind may have a field that verl has too, such as `algorithm.gamma`.
        if equals and name not in declared_fields() and (_match(name) or name.startswith(_VERLS_SECTIONS)):
            typed[name] = text
        else:
            others.append(word)
    given, values, notes, ignored = Given(typed), dict[str, Any](), [], dict[str, list[str]]()
    own_rules = verl.FOR_VLLM if "algorithm.sampler vllm" in " ".join(others).replace("=", " ") else {}
    for name, text in given.items():
        if (pattern := _match(name)) in _IGNORED and name not in own_rules:
            ignored.setdefault(_IGNORED[pattern], []).append(name)
            continue
        with findings.check():
            values |= (own := _translated(own_rules.get(name) or TABLE.get(pattern), name, text, given))
            became = " ".join(f"--{path.replace('_', '-')} {_shown(value)}" for path, value in own.items())
            notes.append(f"{name}={text} -> {became or 'so it is already'}")
    return Translation(values, notes + [f"{note}: {', '.join(names)}" for note, names in ignored.items()], others)


def names_verls_config(name: str) -> bool:
    """Whether the value of a `--config-name` is one of verl's own YAML files, and so names no entry."""
    return bool(verl.CONFIG_NAME.fullmatch(name))


def _match(name: str) -> str:
    """The name itself if it has a rule, or else the longest pattern that matches it. Empty if none does."""
    patterns = [name] if name in TABLE else [*TABLE, *_IGNORED]
    return max((pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)), key=len, default="")


def _translated(rule: str | Rule | None, name: str, text: str, given: Given) -> dict[str, Any]:
    if rule is None:
        raise ConfigError(
            f"{name} is not an override that trainbook knows, so it may change results.{did_you_mean(name, TABLE)} "
            "Leave it out if it does not."
        )
    try:
        return {rule: "None" if text == "null" else text} if isinstance(rule, str) else dict(rule(text, given))
    except ValueError as error:
        raise ConfigError(f"{name}={text} {error}.") from None


def _shown(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) and " " in value else str(value)
