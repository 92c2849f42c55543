"""Reward functions: the built-in ones, and users' own. None runs what a model wrote."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from registry import lookup
from registry.schema import GRPO
from robots.errors import UserError
from robots.named import LIST_THE_FILE, REWARDS
from trainers.algorithms.rl.reward_file import RewardFile
from trainers.data.interface import Example

Reward = Callable[[str, Example], bool | float | Mapping[str, Any] | None]
"""A function that judges a response to an example. `register_reward` says what it may return."""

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
    return _equals_an_answer(last_box(response), example)


def answer_line(response: str, example: Example) -> bool | None:
    """Whether what follows the last `Answer:` on its line equals an answer."""
    return _states_an_answer(_after_label(response), example)


def answer_tag(response: str, example: Example) -> bool | None:
    """Whether the content of the last `<answer></answer>` equals an answer."""
    return _states_an_answer(_within_tag(response), example)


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


def _after_label(text: str) -> str | None:
    if not (labels := list(re.finditer(r"answer[*_ ]{0,4}:[\s*_]*", text, re.IGNORECASE))):
        return None
    return _bare(text[labels[-1].end() :].partition("\n")[0])


def _within_tag(text: str) -> str | None:
    _, opened, content = text.rpartition("</answer>")[0].rpartition("<answer>")
    return _bare(content) if opened else None


def _bare(text: str) -> str:
    """An answer without the box, the emphasis, the dollar signs and the full stop around it."""
    text = text.strip().lstrip("*_` ").rstrip("*_`. ")
    return last_box(text) or text.strip("$").removeprefix("\\(").removesuffix("\\)").strip()


BUILT_IN: dict[str, Reward] = {
    reward.__name__: reward for reward in (gsm8k, boxed_math, answer_line, answer_tag, leading_integer)
}


def finder(reward: Reward) -> Callable[[str], str | None] | None:
    """What finds the answer in a response, if `reward` is one of those that hand it to math-verify."""
    finders = (boxed_math, last_box), (answer_line, _after_label), (answer_tag, _within_tag)
    return next((find for built_in, find in finders if built_in is reward), None)


def by_format(response: str, example: Example) -> bool | float | Mapping[str, Any] | None:
    """Score with the built-in reward that suits the example."""
    return BUILT_IN[example.reward](response, example)


def applied(reward: Reward, example: Example) -> Reward:
    """The function that scores `example` if a run has `reward`."""
    return BUILT_IN[example.reward] if reward is by_format else reward


REWARDS.adopt({"auto": by_format, **BUILT_IN})


def register_reward(name: str) -> Callable[[Function], Function]:
    """Decorates a function `(response, example)` that scores a language model, so that `algorithm.reward` can name it.

    The function returns right or wrong as a bool, None for a response that gives no answer, or the reward itself.
    It may also return a dict with one of those as its `score`. The dict's other numbers are logged.
    """
    if not isinstance(name, str):
        raise UserError('A reward is registered under a name: @trainers.register_reward("my_reward").')

    def add(function: Function) -> Function:
        REWARDS.add(name, function, function)
        return function

    return add


def named(name: str) -> Reward:
    if name not in REWARDS:
        lookup.load_user_configs()
    return REWARDS.find(name, LIST_THE_FILE)


def of(algorithm: GRPO) -> Reward:
    """The reward that a run's settings name."""
    if algorithm.reward_file and algorithm.reward != "auto":
        raise UserError(f"There are two rewards, {algorithm.reward!r} and a file. Pass --algorithm.reward auto.")
    if not algorithm.reward_file and (algorithm.reward_function or algorithm.reward_kwargs):
        raise UserError("reward_function and reward_kwargs belong to a file. Pass --algorithm.reward-file.")
    return RewardFile.of(algorithm) if algorithm.reward_file else named(algorithm.reward)


def is_own(algorithm: GRPO) -> bool:
    """Whether a run's reward is the user's."""
    return bool(algorithm.reward_file) or algorithm.reward not in ("auto", *BUILT_IN)


def title(algorithm: GRPO) -> str:
    return algorithm.reward_file or algorithm.reward


def gold_response(example: Example) -> str:
    """A response that is right, in the form that the example's prompt asks for. Without answers, it is any response."""
    answer = next(iter(example.answers), "0")
    forms = {
        "gsm8k": f"#### {answer}",
        "boxed_math": answer if last_box(answer) else f"\\boxed{{{answer}}}",
        "answer_line": f"Answer: {answer}",
        "answer_tag": f"<answer>{answer}</answer>",
    }
    return forms.get(example.reward, answer)


def _equals_an_answer(answer: str | None, example: Example) -> bool | None:
    if not answer or len(answer) > _MAX_ANSWER_CHARACTERS:
        return None
    golds = [last_box(gold) or gold for gold in example.answers]
    if any(answer.split() == gold.split() for gold in golds):
        return True
    import math_verify

    if not (parsed := _latex(answer)):
        return None
    return any(math_verify.verify(_latex(gold), parsed, timeout_seconds=None) for gold in golds)


def _states_an_answer(answer: str | None, example: Example) -> bool | None:
    """Outside of a box, an answer is often prose: a number may have a unit, and a word a full stop."""
    if answer and (_is_among(_number(answer, alone=True), example) or answer in map(_bare, example.answers)):
        return True
    return _equals_an_answer(answer, example)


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
