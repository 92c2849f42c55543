"""Reward functions: the built-in ones, and users' own. None runs what a model wrote."""

import functools
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

from registry import lookup
from robots.errors import UserError
from robots.named import LIST_THE_FILE, Named
from trainers.data.interface import Example

Reward = Callable[[str, Example], bool | float | None]
"""A function that judges a response to an example: right or wrong, None for no answer, or the reward itself."""

Function = TypeVar("Function", bound=Reward)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"[\s*_]*(?P<sign>[-\u2212]?)\\?[$€£]?\s?(?P<late_sign>-?)(?P<digits>{_DIGITS})", re.ASCII)
# What would make the number the start of another: 18/5, 18e3, 18 + 1, 1,2345, 18 or 19, 18 million, 18k.
_GOES_ON = re.compile(
    r"[^\n]*\d|[^\W_]|[*_ ]*(?:[/^!²³½]|\\|(?:hundred|thousand|[mb]illion|dozen|squared|and a half)\b)"
)
_MAX_ANSWER_CHARACTERS = 1000


def gsm8k(response: str, example: Example) -> bool | None:
    """Whether the number after the last `####` is an answer."""
    _, marker, answer = response.rpartition("####")
    return _is_among(_number(answer, alone=True), example) if marker else None


def leading_integer(response: str, example: Example) -> bool | None:
    """Whether the number with which the response begins is an answer."""
    return _is_among(_number(response, alone=False), example)


def boxed_math(response: str, example: Example) -> bool | None:
    """Whether the content of the last `\\boxed{}` equals an answer, according to math-verify."""
    if not (answer := last_box(response)) or len(answer) > _MAX_ANSWER_CHARACTERS:
        return None
    golds = [last_box(gold) or gold for gold in example.answers]
    if any(answer.split() == gold.split() for gold in golds):
        return True
    import math_verify

    if not (parsed := _latex(answer)):
        return None
    return any(math_verify.verify(_latex(gold), parsed, timeout_seconds=None) for gold in golds)


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{}`. None if there is no box, or if it was cut off."""
    if not (boxes := list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


BUILT_IN: dict[str, Reward] = {"gsm8k": gsm8k, "boxed_math": boxed_math, "leading_integer": leading_integer}


def by_format(response: str, example: Example) -> bool | float | None:
    """Score with the built-in reward that suits the example's format."""
    return BUILT_IN[example.reward](response, example)


_REWARDS: Named[Reward] = Named("reward", {"auto": by_format, **BUILT_IN})


def register_reward(name: str) -> Callable[[Function], Function]:
    """Decorates a function `(response, example)` that scores a language model, so that `algorithm.reward` can name it.

    The function returns right or wrong as a bool, None for a response that gives no answer, or the reward itself.
    """
    if not isinstance(name, str):
        raise UserError('A reward is registered under a name: @trainers.register_reward("my_reward").')

    def add(function: Function) -> Function:
        _REWARDS.add(name, function, function)
        return function

    return add


def named(name: str) -> Reward:
    if name not in _REWARDS:
        lookup.load_user_configs()
    return _REWARDS.find(name, LIST_THE_FILE)


def gold_response(example: Example) -> str:
    """A response that is right, in the form that the example's prompt asks for."""
    answer = example.answers[0]
    forms = {"gsm8k": f"#### {answer}", "boxed_math": answer if last_box(answer) else f"\\boxed{{{answer}}}"}
    return forms.get(example.reward, answer)


def _number(text: str, *, alone: bool) -> Decimal | None:
    """The number with which `text` begins, or None.

    With `alone`, its line may go on with a unit, but with nothing that changes the number or offers another.
    """
    if not (match := _NUMBER.match(text)):
        return None
    rest = text[match.end() :]
    if _GOES_ON.match(rest) if alone else re.match(r"[^\W_]|[/^,.]\d", rest):
        return None
    return Decimal("-" * bool(match["sign"] or match["late_sign"]) + match["digits"].replace(",", ""))


def _is_among(number: Decimal | None, example: Example) -> bool | None:
    return None if number is None else any(number == _number(answer, alone=True) for answer in example.answers)


@functools.lru_cache(4096)
def _latex(text: str) -> list[Any]:
    """Parse an answer with math-verify's LaTeX grammar alone: its reader of plain expressions ends in `eval`."""
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off
    reader = math_verify.LatexExtractionConfig(boxed_match_priority=0)
    return math_verify.parse(
        f"\\boxed{{{text}}}", [reader], fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
