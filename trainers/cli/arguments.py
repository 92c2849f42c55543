"""`NAME [overrides]`, which most commands take."""

from collections.abc import Mapping, Sequence

import registry
from registry import overrides
from registry.help import print_help
from robots.errors import Findings

_TINY = {"tiny": "Run the same pipeline at laptop size, with fresh weights and no download."}


def read_config(
    args: Sequence[str], command: str, summary: str, switches: Mapping[str, str] | None = None
) -> tuple[registry.TrainConfig, set[str]]:
    """The named entry with its overrides, and those of the command's own `switches` (name: help) that are on."""
    switches = _TINY | dict(switches or {})
    name, rest = _split_name(list(args))
    wants_help = bool({"-h", "--help"} & set(rest))
    rest = [word for word in rest if word not in ("-h", "--help")]
    if name is None:
        usage = f"{command} NAME [overrides], where NAME is one of: {', '.join(registry.names())}."
        if not wants_help:
            raise registry.ConfigError(f"The config's name comes first: {usage}")
        print_help(registry.TrainConfig(name="NAME"), f"{command} NAME", f"{summary}\n\nUsage: {usage}", switches)

    findings = Findings(registry.ConfigError)
    config = registry.TrainConfig(name="unknown")
    with findings.check():
        config = registry.get(name)
    values = overrides.parse(rest, findings, switches)
    switched_on = {switch for switch in switches if values.pop(switch, False)}
    config = overrides.apply(registry.tiny(config) if "tiny" in switched_on else config, values, findings)
    if wants_help:
        print_help(config, f"{command} {name}", f"{summary}\n\n{name}: {config.description}", switches)
    return config, switched_on


def _split_name(words: list[str]) -> tuple[str | None, list[str]]:
    """The name is the first word, or follows `--config-name` as in openpi."""
    for index, word in enumerate(words):
        flag, equals, attached = word.partition("=")
        if flag.replace("_", "-") == "--config-name" and (equals or index + 1 < len(words)):
            return attached or words[index + 1], words[:index] + words[index + (1 if equals else 2) :]
    if words and not words[0].startswith("-"):
        return words[0], words[1:]
    return None, words
