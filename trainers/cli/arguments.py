"""Turns a command line into the arguments of a command's function.

tyro converts and checks the command's own values, and writes its help. The words are sorted first, because tyro
takes no flag between two positional arguments and no unknown flag before one. Overrides are left to the registry.
"""

import inspect
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Union, get_args, get_origin

import attrs
import docstring_parser
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveTypeInfo

from registry import ConfigError, overrides
from registry.command_line import HELP_FLAGS, Request, read_request
from robots.errors import Findings, UserError, did_you_mean
from trainers.cli.parameters import Overrides, Parameter, catch_all, parameters_of

_SHORT = {"-o": "--output"}
_STYLE = (tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes)


def parse(command: Callable[..., Any], program: str, args: Sequence[str]) -> inspect.BoundArguments:
    """Read `args` for `command`. After printing its help or an error, tyro raises `SystemExit` with 0 or 2."""
    own, rest = list(parameters_of(command)), catch_all(command)
    takes_request = rest is not None and rest.annotation is Request
    # Beside `NAME [overrides]`, a boolean flag has all the spellings of an override, such as `dry_run=true`.
    switches = [one for one in own if takes_request and one.most_words == 0]
    words, others = _sort(args, [one for one in own if one not in switches])

    given: dict[str, Any] = {rest.name: others} if rest else {}
    if rest and takes_request:
        request = given[rest.name] = _read_request(command, program, others, own)
        given |= {one.name: request.is_on(one.name) for one in switches}
    elif any(word in HELP_FLAGS for word in others):
        words = ["--help"]
    elif rest and rest.annotation is Overrides:
        given[rest.name] = overrides.parse(others, findings := Findings(ConfigError))
        findings.raise_if_any()
    elif others and not rest:
        spelling = others[0].partition("=")[0]
        if not _is_flag(spelling):
            raise UserError(f"{others[0]!r} is one argument too many. See `{program} --help`.")
        raise UserError(f"{spelling} is not a flag.{did_you_mean(spelling, _flags(own))} See `{program} --help`.")
    return _read_with_tyro(command, program, words, given)


def with_own_flags(problem: str, command: Callable[..., Any]) -> str:
    """Suggest the command's own flags too, where the registry says that it does not know a flag."""
    flags, unknown = _flags(parameters_of(command)), re.fullmatch(r"(--[\w-]+) is not a flag\.(.*)", problem)
    if not (unknown and did_you_mean(unknown[1], flags)):
        return problem
    fields = re.findall(r"--(?!help)[\w.-]+", unknown[2])
    return f"{unknown[1]} is not a flag.{did_you_mean(unknown[1], {*flags, *fields})}"


def _flags(parameters: Iterable[Parameter]) -> dict[str, Parameter]:
    return {one.flag: one for one in parameters if not one.positional}


def _is_flag(word: str) -> bool:
    """A negative number, and text with a space in it, are values although they may start with a dash."""
    return re.fullmatch(r"-[^\d. ][^ ]*", word) is not None


def _sort(args: Sequence[str], parameters: Sequence[Parameter]) -> tuple[list[str], list[str]]:
    """Return the command's own words, with the flags before the positional arguments, and then all other words."""
    flags, room = _flags(parameters), sum(one.most_words for one in parameters if one.positional)
    words, flags_ended = deque(args), False

    def value_follows() -> bool:
        return bool(words) and not _is_flag(words[0]) and words[0].partition("=")[0] not in flags

    named, positional, others = list[str](), list[str](), list[str]()
    while words:
        word = words.popleft()
        spelling, equals, attached = word.partition("=")
        if flags_ended or not _is_flag(spelling):
            (positional if len(positional) < room else others).append(word)
        elif word == "--":
            flags_ended = True
        elif parameter := flags.get(_SHORT.get(spelling, spelling).replace("_", "-")):
            values = [attached] if equals else []
            while not equals and len(values) < parameter.most_words and value_follows():
                values.append(words.popleft())
            if bool(values) != bool(parameter.most_words):
                raise UserError(
                    f"{spelling} takes no value. Write it alone." if values else f"{spelling} needs a value."
                )
            named += ["=".join([parameter.flag, *values[:1]]), *values[1:]]
        else:
            others.append(word)
    return [*named, "--", *positional], others


def _read_request(command: Callable[..., Any], program: str, words: list[str], own: Sequence[Parameter]) -> Request:
    """Read `NAME [overrides]`. Its help lists the config's fields, after the command's description and flags."""
    docstring = docstring_parser.parse(inspect.getdoc(command) or "", docstring_parser.DocstringStyle.GOOGLE)
    helps = {item.arg_name: item.description or "" for item in docstring.params}
    switches = {one.name: helps[one.name] for one in own if one.most_words == 0}
    for declared in inspect.signature(command).parameters.values():
        if attrs.has(declared.annotation) and declared.annotation is not Request:
            described = docstring_parser.parse(inspect.getdoc(declared.annotation) or "").params
            helps |= {item.arg_name: item.description or "" for item in described}
    flags = [f"{one.flag}: {helps[one.name]}" for one in own if one.name not in switches]
    return read_request(words, program, "\n\n".join([(docstring.description or "").strip(), *flags]), switches)


def _read_with_tyro(
    command: Callable[..., Any], program: str, words: list[str], given: dict[str, Any]
) -> inspect.BoundArguments:
    """Let tyro read the parameters that are not in `given`. It calls a stand-in, so that the command runs later."""
    signature = inspect.signature(command)

    def bind(*args: Any, **options: Any) -> inspect.BoundArguments:
        return signature.bind(*args, **options, **given)

    left = [one for one in signature.parameters.values() if one.name not in given]
    bind.__doc__, bind.__annotations__ = command.__doc__, {one.name: _for_tyro(one) for one in left}
    bind.__signature__ = signature.replace(parameters=left)  # type: ignore[attr-defined]
    return tyro.cli(bind, prog=program, args=words, config=_STYLE)


def _for_tyro(parameter: inspect.Parameter) -> Any:
    """Restate an annotation, so that the help names a positional argument and the command starts sooner.

    tyro checks the default of `X | None` and of a tuple with typeguard, whose import takes 0.1 s. It does not need that
    for `Optional[X]`, nor for a plain class that comes with its reader.
    """
    annotation = parameter.annotation
    if isinstance(annotation, types.UnionType):
        annotation = Union[get_args(annotation)]  # noqa: UP007
    elif get_origin(annotation) is tuple:
        annotation = Annotated[
            object, ConstructorRegistry.get_primitive_spec(PrimitiveTypeInfo.make(annotation, set()))
        ]
    is_positional = parameter.kind is parameter.POSITIONAL_ONLY
    return Annotated[annotation, tyro.conf.arg(metavar=parameter.name.upper())] if is_positional else annotation
