"""Reads the command line `NAME [overrides]`, for trainbook's commands and for a user's own script."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from registry import lookup, overrides, peers
from registry.flat import with_values
from registry.schema import ConfigError, TrainConfig
from registry.shrink import tiny
from registry.sources import is_stored, load
from robots.errors import Findings, UserError, abridged, printable

HELP_FLAGS = ("-h", "--help")
TINY = {"tiny": "Run the same pipeline at laptop size, with fresh weights and no download."}


def cli(args: Sequence[str] | None = None) -> TrainConfig:
    """Return the config that a script's command line names, as in `python script.py NAME --batch-size 64`.

    NAME is an entry, which the script may have registered itself, or a JSON file or a run's folder. The overrides,
    `--tiny` and `--config-name` work as they do in `train`. On `--help`, this explains every field and exits with
    status 0. On a mistake, it prints the error and exits with status 2.

    Args:
        args: The words to read. The default is `sys.argv[1:]`.
    """
    try:
        return read_request(sys.argv[1:] if args is None else args, Path(sys.argv[0]).name).config_to_train()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


@attrs.frozen
class Request:
    """What a command line asks for: a config to start from, and the overrides and switches given with it.

    Attributes:
        values: The overrides by dotted path, and the switches by name.
        switches: The help of each boolean flag, such as `tiny`, that belongs to the program and not to the config.
        base_is_stored: Whether `base` was read from a run or a checkpoint.
    """

    base: TrainConfig
    values: dict[str, Any]
    switches: Mapping[str, str]
    base_is_stored: bool = False

    def is_on(self, switch: str) -> bool:
        return self.values.get(switch) is True

    def config(self, more: Mapping[str, Any] | None = None) -> TrainConfig:
        """Return the base, shrunk if `--tiny` is on, with the overrides and then the values in `more` applied."""
        values = {**self.values, **(more or {})}
        base = tiny(self.base) if values.get("tiny") else self.base
        values = overrides.as_meant_for(base, values)
        return with_values(base, {path: value for path, value in values.items() if path not in self.switches})

    def config_to_train(self, more: Mapping[str, Any] | None = None) -> TrainConfig:
        """Return `config`, unless training it would run a file that only a stored config names."""
        config = self.config(more)
        for path, file in {**config.algorithm.code_files, **config.algorithm.programs}.items():
            if self.base_is_stored and path not in {**self.values, **(more or {})}:
                raise ConfigError(
                    f"The stored config names the code in {file!r}, which is not run on its word alone. If you trust "
                    f"that file, pass it with {overrides.flag(path)}."
                )
        return config


def read_request(
    args: Sequence[str],
    program: str,
    description: str = "",
    switches: Mapping[str, str] | None = None,
    *,
    complete: bool = True,
) -> Request:
    """Read `NAME [overrides]`, and raise one `ConfigError` with all mistakes. On `--help`, print the help and exit.

    Args:
        program: The name of the command or script, for messages.
        description: What `--help` says about the program.
        switches: The program's boolean flags besides `--tiny`, with their help.
        complete: Whether the overrides must give a valid config by themselves. A sweep adds values to them later.
    """
    switches = TINY | dict(switches or {})
    source, words = _split_name([word for word in args if word not in HELP_FLAGS])
    wants_help = any(word in HELP_FLAGS for word in args)
    if source is None and not wants_help:
        yours = f" Yours are: {abridged(names)}." if (names := lookup.user_names()) else ""
        raise ConfigError(
            f"The config's name comes first: {program} NAME [overrides]. `trainbook list` shows the names.{yours}"
        )

    findings, base = Findings(ConfigError), TrainConfig(name="NAME")
    with findings.check():
        base = load(source) if source else base
    notes: list[str] = []
    values = overrides.parse(words, findings, switches, notes, base)
    request = Request(base, values, switches, bool(source and is_stored(source)))
    if complete:
        with findings.check():
            request.config()
    findings.raise_if_any()
    for note in notes:
        print(printable(note), file=sys.stderr)
    if wants_help:
        from registry.help import print_help

        about = base.description or "NAME is an entry, a JSON file, or a run's folder."
        print_help(request.config(), f"{program} {source or 'NAME'}", f"{description}\n\n{about}".strip(), switches)
    return request


def _split_name(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the config's name and the other words. The name is the first word, or follows openpi's `--config-name`."""
    for index, word in enumerate(words):
        flag, equals, attached = word.partition("=")
        is_ours = flag.replace("_", "-") == "--config-name" and not peers.names_verls_config(attached)
        if is_ours and (attached or (not equals and index + 1 < len(words))):
            return attached or words[index + 1], words[:index] + words[index + (1 if equals else 2) :]
    if words and not words[0].startswith("-"):
        return words[0], words[1:]
    return None, words
