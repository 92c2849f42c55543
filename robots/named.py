"""A table of things that users register by name: entries, kinds, robots, transforms, rewards and simulators."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from robots.errors import UserError, did_you_mean

T = TypeVar("T")

LIST_THE_FILE = (
    "Name the file that registers it in TRAINBOOK_CONFIGS, or in configs under [tool.trainbook] in pyproject.toml."
)
OUR_PACKAGES = ("registry", "robots", "trainers")


class _Origin(NamedTuple):
    """Where a user registered something.

    Attributes:
        place: The file and line.
        execution: The frame of the file or notebook cell that was being run.
        definition: The module and name of the class or function, if the thing is one or is built around one.
    """

    place: str
    execution: FrameType | None
    definition: str | None

    def repeats(self, earlier: "_Origin") -> bool:
        """Whether this is the same class or function defined anew, or the same file or notebook run again."""
        if self.definition and self.definition == earlier.definition:
            return True
        now, then = self.execution, earlier.execution
        return now is not None and then is not None and now is not then and _module(now) == _module(then)


class Named(Mapping[str, T]):
    """A table of things by unique name.

    Registering the same thing again, as a notebook does when a cell is rerun, replaces it.

    Args:
        noun: What messages call one of the things.
        built_in: The things that ship with trainbook. They cannot be replaced.
    """

    def __init__(self, noun: str, built_in: Mapping[str, T] | None = None, error: type[UserError] = UserError) -> None:
        self._noun, self._error, self._items = noun, error, dict(built_in or {})
        self._origins: dict[str, _Origin] = {}

    def __getitem__(self, name: str) -> T:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, name: str, item: T, definition: object = None) -> T:
        """Register `item`. `definition` is the class or function that the item is, or is built around."""
        origin, earlier = _origin(definition), self._origins.get(name)
        if name in self and not (origin and earlier and origin.repeats(earlier)):
            raise self._error(
                f"A {self._noun} named {name!r} exists already, from {earlier.place if earlier else 'trainbook itself'}"
                f". Give the one at {origin.place if origin else 'hand'} another name."
            )
        self._items[name] = item
        if origin:
            self._origins[name] = origin
        return item

    def adopt(self, items: Mapping[str, T]) -> None:
        """Take over what another process has registered."""
        self._items.update(items)

    def is_users(self, name: str) -> bool:
        return name in self._origins

    def find(self, name: str, advice: str | None = None) -> T:
        """The thing called `name`. The error for an unknown one ends in `advice`, or lists the known names."""
        if name not in self:
            advice = f"Known: {', '.join(sorted(self))}." if advice is None else advice
            raise self._error(f"No {self._noun} is named {name!r}.{did_you_mean(name, self)} {advice}".rstrip())
        return self[name]


TRANSFORMS: Named[Any] = Named("transform")
"""Users' transform classes. The table is here so that the registry can read it without importing NumPy."""

REWARDS: Named[Any] = Named("reward")
"""The functions that score a language model's responses. trainbook's own join when their module is imported."""


def _origin(definition: object) -> _Origin | None:
    """Where the user is registering something. None while one of trainbook's own modules is being imported."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    execution = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    if execution and _is_ours(execution):
        return None
    caller = next((frame for frame in frames if not _is_ours(frame)), frames[-1])
    name = getattr(definition, "__qualname__", "<lambda>")
    defined_as = None if name.endswith("<lambda>") else f"{definition.__module__}:{name}"
    return _Origin(f"{caller.f_code.co_filename}:{caller.f_lineno}", execution, defined_as)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in OUR_PACKAGES
