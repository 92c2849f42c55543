"""What a row of prompts means: its prompt, its answers, and the built-in reward that suits it."""

import re
from collections.abc import Mapping
from typing import Any

from trainers.data.interface import Example, Prompt

GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
SHAPES = "question and answer (GSM8K), prompt and reward_model (verl), or prompt and solutions (AReaL-boba)"
NO_OBJECT = "not a JSON object"

# How a prompt asks for each reward's form. A heading is no request, and neither is a bare "Answer:" at the end.
_REQUESTS = {
    "boxed_math": re.compile(r"\\boxed|\bboxed\s*\{"),
    "answer_tag": re.compile(r"<answer>"),
    "gsm8k": re.compile(r"[^\n#]####(?!#)|^#### *(?:-?\d+ *$|[<\[{])", re.MULTILINE),
    "answer_line": re.compile(r"(?:Answer|ANSWER):[ \t]*\S|[\"'`]answer:"),
}
# verl's values of `data_source`, by the reward that matches its scorer. Those without one are scored by running code.
_SOURCES = {
    "gsm8k": re.compile(r"(openai/)?gsm8k"),
    "boxed_math": re.compile(r"lighteval/MATH|.*/MATH-(lighteval|500)|numina_.*|hiyouga/geometry3k"),
    "answer_line": re.compile(r"math|math_dapo(_reasoning)?|aime.*"),
    "leading_integer": re.compile("sums"),
    "": re.compile("codecontests|apps|codeforces|taco"),
}


def example_of(row: Any, place: str) -> Example:
    """The example that a row holds. Raises `ValueError` with what is wrong with it."""
    if not isinstance(row, dict):
        raise ValueError(NO_OBJECT)
    usual: str | None
    if "reward_model" in row:
        prompt, source = _prompt(row), str(row.get("data_source"))
        truth = row["reward_model"].get("ground_truth") if isinstance(row["reward_model"], dict) else None
        usual = next((reward for reward, names in _SOURCES.items() if names.fullmatch(source)), None)
    elif "solutions" in row:
        prompt, truth, usual = _prompt(row), row["solutions"], "boxed_math"
        if not _answers(truth):
            raise ValueError("solutions is empty or not text")
    elif "question" in row and "answer" in row:
        prompt, truth, usual = *_of_raw_gsm8k(row), "gsm8k"
    else:
        raise ValueError(f"the fields are not {SHAPES}")
    reward = _suited_reward(prompt, usual)
    return Example(
        prompt=prompt,
        answers=_answers(truth),
        reward="boxed_math" if reward is None else reward,
        reward_is_guess=reward is None,
        row=row,
        place=place,
    )


def _suited_reward(prompt: Prompt, usual: str | None) -> str | None:
    """The reward for the form that the prompt asks for. If it asks for none, or for several, the `usual` one leads."""
    text = prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt)
    if usual == "" or (usual in _REQUESTS and _REQUESTS[usual].search(text)):
        return usual
    return next((reward for reward, request in _REQUESTS.items() if request.search(text)), usual)


def _of_raw_gsm8k(row: Mapping[str, Any]) -> tuple[Prompt, str]:
    if not _is_text(row["question"]):
        raise ValueError("question is empty or not text")
    _, marker, answer = str(row["answer"]).rpartition("####")
    if not (marker and answer.strip()):
        raise ValueError("answer does not end in '#### N'")
    return [{"role": "user", "content": f"{row['question']} {GSM8K_INSTRUCTION}"}], answer.strip().replace(",", "")


def _prompt(row: Mapping[str, Any]) -> Prompt:
    if isinstance(prompt := row.get("prompt"), list):
        turns = [_with_parts_joined(turn) for turn in prompt if isinstance(turn, dict) and _is_text(turn.get("role"))]
        contents = [turn.get("content") for turn in turns]
        is_chat = len(turns) == len(prompt) and all(isinstance(content, str) for content in contents)
        if is_chat and any(map(_is_text, contents)):
            return prompt if turns == prompt else turns
    elif _is_text(prompt):
        return str(prompt)
    raise ValueError("prompt is empty, or neither text nor a list of turns with role and content")


def _with_parts_joined(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn whose content is a list of parts, as one text."""
    if not isinstance(parts := turn.get("content"), list):
        return turn
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("prompt has a part that is not text, and the model is shown no image, video or audio")
    return turn | {"content": "".join(texts)}


def _answers(truth: Any) -> tuple[str, ...]:
    """The answers as text. There are none if `truth` is something that only a user's own reward can read."""
    answers = truth if isinstance(truth, list) else [truth]
    are_plain = all(_is_text(answer) or type(answer) in (int, float) for answer in answers)
    return tuple(map(str, answers)) if are_plain else ()


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
