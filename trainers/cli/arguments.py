"""Reading command lines: a command's own options, and `NAME [overrides]`."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs

import registry
from registry import overrides
from robots.errors import Findings, UserError, did_you_mean
from trainers.cli.dispatch import COMMANDS
from trainers.cli.output import printable

TINY = {"tiny": "Run the same pipeline at laptop size, with fresh weights and no download."}


class Parser(argparse.ArgumentParser):
    """For options that are not fields of a config."""

    def __init__(self, command: str, *, formats: Sequence[str] = (), **options: Any) -> None:
        super().__init__(f"trainbook {command}", description=COMMANDS[command], allow_abbrev=False, **options)
        if formats:
            self.add_argument("--format", choices=["text", *formats], default="text")

    @property
    def choices(self) -> dict[str, list[str]]:
        """Each flag, with the values that it can take if those are listed."""
        return {flag: list(action.choices or ()) for flag, action in self._option_string_actions.items()}

    def error(self, message: str) -> NoReturn:
        unknown = message.removeprefix("unrecognized arguments: ").split()[0].partition("=")[0]
        hint = did_you_mean(unknown, self.choices) if unknown.startswith("-") else ""
        raise UserError(f"{message}.{hint} See `{self.prog} --help`.")


@attrs.frozen
class Request:
    """A config's name or file, and the overrides and switches that were given with it."""

    source: str
    base: registry.TrainConfig
    values: dict[str, Any]
    switches: Mapping[str, str]

    def is_on(self, switch: str) -> bool:
        return self.values.get(switch) is True

    def config(self, more: Mapping[str, Any] | None = None) -> registry.TrainConfig:
        """The base, shrunk if `--tiny` is on, with the overrides and then `more` applied."""
        values = overrides.as_meant_for(self.base, {**self.values, **(more or {})})
        base = registry.tiny(self.base) if values.get("tiny") else self.base
        return registry.with_values(base, {path: value for path, value in values.items() if path not in self.switches})


def read_request(
    args: Sequence[str],
    command: str,
    switches: Mapping[str, str] | None = None,
    *,
    usage: str = "",
    complete: bool = True,
) -> Request:
    """Raises all mistakes together. With `--help`, explains every field and exits.

    Args:
        switches: The command's own boolean flags, with their help.
        usage: How its other options are written, for `--help`.
        complete: Whether the overrides must give a valid config as they are.
    """
    switches = TINY | dict(switches or {})
    source, rest = _split_name(list(args))
    wants_help = bool({"-h", "--help"} & set(rest))
    rest = [word for word in rest if word not in ("-h", "--help")]
    if source is None and not wants_help:
        raise registry.ConfigError(
            f"The config's name comes first: {command} NAME [overrides]. `trainbook list` shows the names."
        )

    findings, base = Findings(registry.ConfigError), registry.TrainConfig(name="NAME")
    with findings.check():
        base = registry.load(source) if source else base
    notes: list[str] = []
    request = Request(source or "NAME", base, overrides.parse(rest, findings, switches, notes), switches)
    if complete:
        with findings.check():
            request.config()
    findings.raise_if_any()
    for note in notes:
        print(printable(note), file=sys.stderr)
    if wants_help:
        from registry.help import print_help

        about = base.description or "NAME is an entry, a JSON file, or a run's folder."
        print_help(
            request.config(),
            f"trainbook {command} {request.source} {usage}".strip(),
            f"{COMMANDS[command]}\n\n{about}",
            switches,
        )
    return request


def _split_name(words: list[str]) -> tuple[str | None, list[str]]:
    """The name is the first word, or follows `--config-name` as in openpi."""
    for index, word in enumerate(words):
        flag, equals, attached = word.partition("=")
        if flag.replace("_", "-") == "--config-name" and (attached or (not equals and index + 1 < len(words))):
            return attached or words[index + 1], words[:index] + words[index + (1 if equals else 2) :]
    if words and not words[0].startswith("-"):
        return words[0], words[1:]
    return None, words


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)
