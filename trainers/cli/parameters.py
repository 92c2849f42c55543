"""The types with which a command declares its parameters, and the flags that follow from such a declaration.

A parameter before `/` is positional, and any other is a flag. A parameter whose type is an attrs class stands for a
flag for each field. A parameter of the type `Request`, `Overrides` or `Words` gets all the other words.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, NewType, get_args, get_origin

import attrs
import tyro
from tyro.constructors import PrimitiveConstructorSpec

import registry
from registry.command_line import Request
from registry.overrides import flag

Overrides = NewType("Overrides", dict[str, Any])
"""New values, by dotted path, for the fields of a config that the command finds by itself."""
Words = NewType("Words", list[str])
"""Overrides and `--tiny` as they were typed, for a command that passes them on to `read_request`."""


@attrs.frozen
class Suggested:
    """Marks a parameter for which the shell offers the words that `find` returns."""

    find: Callable[[], Iterable[str]]


def whole_number(least: int, most: float = math.inf) -> PrimitiveConstructorSpec[int]:
    """Tell tyro to accept only the whole numbers from `least` to `most`."""

    def read(words: list[str]) -> int:
        if not (words[0].isdecimal() and least <= int(words[0]) <= most):
            span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"must be a whole number {span}, not {words[0]!r}.")
        return int(words[0])

    return PrimitiveConstructorSpec(
        1, "N", read, lambda value: isinstance(value, int | None), lambda value: [str(value)]
    )


Count = Annotated[int, whole_number(0)]
Positive = Annotated[int, whole_number(1)]
Limit = Annotated[Positive | None, whole_number(1)]  # The outer reader keeps tyro from listing each member's error.
EntryName = Annotated[str, Suggested(registry.names)]
Format = Annotated[Literal["text", "json"], tyro.conf.arg(help="Print the result for people or for programs.")]
Precision = Literal["bfloat16", "float32"]


@attrs.frozen
class Parameter:
    """One positional argument or flag of a command.

    Attributes:
        parts: The annotation and all that is nested in it: types, tyro's markers and ours.
    """

    name: str
    positional: bool
    parts: tuple[Any, ...]

    @property
    def flag(self) -> str:
        """A name that Python reserves is declared with an underscore at its end, as in `from_`."""
        return flag(self.name.removesuffix("_"))

    @property
    def most_words(self) -> float:
        """How many words the value can have."""
        is_list = any(get_origin(part) is tuple for part in self.parts) and tyro.conf.UseAppendAction not in self.parts
        return math.inf if is_list else 0 if bool in self.parts else 1

    def suggestions(self) -> list[str]:
        """List the values for the shell to offer."""
        choices = [word for part in self.parts if get_origin(part) is Literal for word in get_args(part)]
        return choices + [word for part in self.parts if isinstance(part, Suggested) for word in part.find()]


def parameters_of(command: Callable[..., Any]) -> Iterator[Parameter]:
    """List a command's positional arguments and flags, with those of its attrs classes."""
    for name, declared in inspect.signature(command).parameters.items():
        if declared.annotation in (Request, Overrides, Words):
            continue
        if attrs.has(declared.annotation):
            yield from parameters_of(declared.annotation)
        else:
            parts = tuple(_parts(declared.annotation))
            yield Parameter(name, declared.kind is declared.POSITIONAL_ONLY or tyro.conf.Positional in parts, parts)


def catch_all(command: Callable[..., Any]) -> inspect.Parameter | None:
    """Find the parameter that gets the words which are not the command's own."""
    declared = inspect.signature(command).parameters.values()
    return next((one for one in declared if one.annotation in (Request, Overrides, Words)), None)


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _parts(inner)
