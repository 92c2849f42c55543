"""Shell completion. The scripts ask trainbook each time, so that they know the user's own entries."""

import contextlib
import importlib
from collections.abc import Sequence
from typing import Literal, get_args, get_origin

import registry
from registry import overrides
from registry.schema.fields import members
from robots import Robot, UserError, catalog
from trainers.cli.arguments import TINY, Parser
from trainers.cli.dispatch import COMMANDS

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

_TAKE_A_NAME = ("train", "compute-norm-stats", "fetch", "show")
_TAKE_OVERRIDES = (*_TAKE_A_NAME, "new", "sweep")


def parser() -> Parser:
    parser = Parser("completion", epilog='Add to your shell\'s start-up file: eval "$(trainbook completion bash)"')
    parser.add_argument("shell", choices=_SCRIPTS)
    return parser


def main(args: Sequence[str]) -> None:
    if args and args[0] == "--words":
        found = []
        with contextlib.suppress(UserError):
            found = [word for word in _candidates(args[1:-1], args[-1]) if word.startswith(args[-1])]
        for word in found:
            print(word)
    else:
        print(_SCRIPTS[parser().parse_args(args).shell])


def _candidates(before: Sequence[str], current: str) -> Sequence[str]:
    program, *words = before
    if not program.endswith("trainbook"):
        words.insert(0, program.rpartition("/")[2])
    if not words:
        return list(COMMANDS)
    if (command := words[0]) not in COMMANDS:
        return []

    options = _options(command)
    if current.startswith("-"):
        return list(options)
    if choices := options.get(words[-1].replace("_", "-")):
        return choices
    wants_name = command == "diff" or words[-1] == "--from" or (command in _TAKE_A_NAME and len(words) == 1)
    return registry.names() if wants_name else list(_SCRIPTS) if command == "completion" else []


def _options(command: str) -> dict[str, Sequence[str]]:
    """Each flag, with the values that it can take if those can be listed."""
    module = importlib.import_module(f"trainers.cli.{command.replace('-', '_')}")
    options = module.parser().choices if hasattr(module, "parser") else {"--help": []}
    if command not in _TAKE_OVERRIDES:
        return options
    options |= {overrides.flag(switch): [] for switch in TINY | getattr(module, "SWITCHES", {})}
    for path, annotation in overrides.value_types().items():
        kinds = members(get_args(annotation)[0] if get_origin(annotation) is tuple else annotation)
        options[overrides.flag(path)] = [
            word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)
        ]
        if Robot in kinds:
            registry.names()  # their files may add robots
            options[overrides.flag(path)] = catalog.names()
        if annotation is bool:
            section, dot, name = path.rpartition(".")
            options[overrides.flag(f"{section}{dot}no_{name}")] = []
    return options
