"""The command `trainbook completion`. Its scripts ask trainbook at each Tab, so they know the user's own entries."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Literal, get_args, get_origin

import registry
from registry import overrides
from registry.command_line import TINY, Request
from registry.lookup import load_user_configs
from registry.schema.fields import members
from robots import Robot, UserError, catalog
from trainers.cli import commands
from trainers.cli.parameters import Overrides, catch_all, parameters_of

_SCRIPTS = {
    "bash": """\
_trainbook() {
  mapfile -t COMPREPLY < <(trainbook completion --words "${COMP_WORDS[@]:0:COMP_CWORD+1}" 2>/dev/null)
}
complete -o default -F _trainbook trainbook train compute-norm-stats""",
    "zsh": """\
_trainbook() {
  local -a found
  found=(${(f)"$(trainbook completion --words "${(@)words[1,CURRENT]}" 2>/dev/null)"})
  compadd -a found || _files
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _trainbook trainbook train compute-norm-stats""",
}


def main(shell: Literal["bash", "zsh"], /) -> None:
    """Print a completion script for bash or zsh.

    Add this to your shell's start-up file: eval "$(trainbook completion bash)"

    Args:
        shell: The shell that the script is for.
    """
    print(_SCRIPTS[shell])


def print_candidates(line: Sequence[str]) -> None:
    """Print the words that may complete the last word of `line`, whose first word is the program."""
    if len(line) < 2:
        return
    program, *words, current = line
    if not program.endswith("trainbook"):
        words.insert(0, program.rpartition("/")[2])
    with contextlib.suppress(UserError):  # a broken config file is for the command itself to report
        load_user_configs()  # they may add robots and simulators
    with contextlib.suppress(UserError):
        for word in _candidates(words, current):
            if word.startswith(current):
                print(word)


def _candidates(words: Sequence[str], current: str) -> Iterable[str]:
    if not words or words[0] not in commands.NAMES:
        return () if words else commands.NAMES
    command = commands.function(words[0])
    own, rest = list(parameters_of(command)), catch_all(command)
    fields = _field_flags() if rest else {}
    if rest and rest.annotation is not Overrides:
        fields |= {overrides.flag(switch): [] for switch in TINY}
    flags = {one.flag: one for one in own if not one.positional}
    if current.startswith("-"):
        return dict.fromkeys(["--help", *flags, *fields])

    previous = words[-1].replace("_", "-")
    if previous in flags and flags[previous].most_words:
        return flags[previous].suggestions()
    if previous in fields:
        return fields[previous]
    if rest and rest.annotation is Request and (len(words) == 1 or previous == "--config-name"):
        return registry.names()
    return [word for one in own if one.positional for word in one.suggestions()]


def _field_flags() -> dict[str, list[str]]:
    """Map the flag of each field of a config to the values that it can take, if those can be listed."""
    flags = {}
    for path, annotation in overrides.value_types().items():
        kinds = members(get_args(annotation)[0] if get_origin(annotation) is tuple else annotation)
        choices = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
        flags[overrides.flag(path)] = catalog.names() if Robot in kinds else choices
        if annotation is bool:
            section, dot, name = path.rpartition(".")
            flags[overrides.flag(f"{section}{dot}no_{name}")] = []
    return flags
