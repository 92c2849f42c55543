"""The kinds of rule by which a peer's override becomes ours. A rule refuses by raising `ValueError`."""

import re
from collections.abc import Callable, Mapping
from typing import Any


class Given(dict[str, str]):
    """The peers' overrides by name, each as its text without the quotes around it. `quoted` has them as typed."""

    def __init__(self, quoted: Mapping[str, str]) -> None:
        super().__init__({name: unquoted(text) for name, text in quoted.items()})
        self.quoted = quoted


Rule = Callable[[str, Given], Mapping[str, Any]]
"""A function from a value's text, and all of the peers' overrides that were given, to our values by path."""

ENDLESS = 10**9
"""A number of steps that no run reaches."""


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def is_on(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("must be True or False")
    return text.lower() == "true"


def count(text: str) -> int:
    if not text.removeprefix("-").isdecimal():
        raise ValueError("must be a whole number")
    return int(text)


def only(*allowed: str, because: str) -> Rule:
    def rule(text: str, _: Given) -> dict[str, Any]:
        if re.sub(r"(?<=\d)\.0*$", "", text.lower()) not in allowed:
            raise ValueError(f"can only be {allowed[0]} here: {because}")
        return {}

    return rule


def interval(path: str) -> Rule:
    """The rule for an interval, which verl and RLinf switch off with -1.

    The last step is saved and validated in any case.
    """
    return lambda text, _: {path: count(text) if count(text) > 0 else ENDLESS}


def epochs(text: str, given: Given) -> dict[str, Any]:
    """The rule for a number of epochs. It lifts the entry's number of steps, which must not end the run sooner."""
    has_steps = any(given.get(name, "null") != "null" for name in ("trainer.total_training_steps", "runner.max_steps"))
    return {"algorithm.max_epochs": text} | ({} if has_steps else {"num_train_steps": ENDLESS})


def seed(text: str, given: Given) -> dict[str, Any]:
    if len({given[name] for name in ("actor.seed", "data.seed") if name in given}) > 1:
        raise ValueError("must equal the other seed: one seed decides everything here")
    return {} if text == "null" else {"seed": text}
