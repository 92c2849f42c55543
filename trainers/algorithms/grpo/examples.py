"""The checks of a run's examples against its reward, so that no row is scored or shown wrongly in silence."""

import contextlib
import importlib.metadata
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from registry.schema import GRPO
from registry.schema.data.interface import BUILTIN
from robots.errors import UserError, abridged
from trainers.algorithms.rl import rewards
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.data.interface import Example
from trainers.system import watchdog

log = logging.getLogger(__name__)

_ANTLR = "antlr4-python3-runtime"
_GOLD_ROWS, _GOLD_SECONDS = 64, 30  # for trying a reward that may be slow
_GAPS = ("nan", "inf", "-inf")
_MEDIA = re.compile(r"(image|img|picture|video|audio)s?(_(url|path|file|bytes|data)s?)?|multi_modal_data", re.I)
_OWN_PROMPTS = "Those prompts are built in. Pass your own as --data.train-files and --data.val-files."
_OWN_REWARD = "a reward of your own, by --algorithm.reward or --algorithm.reward-file"


def unusable(algorithm: GRPO, examples: Sequence[Example]) -> Iterator[str]:
    """Yield the problems of rows that would be trained on without a part of their prompt, or without an answer."""
    if media := {example.place: fields for example in examples if (fields := _media_fields(example))}:
        yield (
            f"{len(media)} rows have pictures, videos or sound in {', '.join(sorted(set().union(*media.values())))}: "
            f"{abridged(list(media), 3)}. The model would be shown only their text. Remove those rows, or rename the "
            "field if the prompts do not need it."
        )
    gaps = [example.place for example in examples if _has_gap(example)]
    if rewards.is_own(algorithm):
        if gaps:
            log.warning("The answer of %d rows is missing, NaN or infinite: %s.", len(gaps), abridged(gaps, 3))
        return
    if gaps:
        yield f"The answer is missing, NaN or infinite at {abridged(gaps, 5)}. Mend or remove those rows."
    if other := [example.place for example in examples if not (example.answers or _has_gap(example))]:
        yield f"The answer is neither text nor a number at {abridged(other, 3)}. Score those with {_OWN_REWARD}."
    if algorithm.reward != "auto":
        return
    if unsuited := [example.place for example in examples if not example.reward]:
        yield f"No built-in reward runs a program against tests, as {abridged(unsuited, 3)} need. Give {_OWN_REWARD}."
    if guessed := [example.place for example in examples if example.reward_is_guess]:
        log.warning(
            "Neither the prompt nor the data_source of %d rows tells the form of their answer: %s. Only an answer in "
            "\\boxed{} will count. Pass --algorithm.reward to choose.",
            *(len(guessed), abridged(guessed, 3)),
        )


def try_gold(algorithm: GRPO, reward: rewards.Reward, examples: Sequence[Example]) -> bool:
    """Try the reward on the data's own answers, and refuse one that would make every group flat.

    Returns:
        Whether the reward only grades: it takes no answer for right, and gives numbers that do not mean wrong.
    """
    name, is_own = rewards.title(algorithm), rewards.is_own(algorithm)
    is_maths = any(rewards.finder(rewards.applied(reward, example)) for example in examples)
    if is_maths and importlib.metadata.version(_ANTLR).startswith("4.9."):
        raise UserError(
            "math-verify misses right answers with ANTLR 4.9, which Hydra and so LIBERO install. Run "
            f"`pip install {_ANTLR}==4.13.2`; the simulator works with that too."
        )
    examples = list({example.place: example for example in examples}.values())  # a file may be given twice
    if is_own or is_maths:
        examples = examples[:: max(1, len(examples) // _GOLD_ROWS)]
    scores, deadline = {}, time.monotonic() + _GOLD_SECONDS
    with contextlib.closing(Scorer(reward, algorithm, 1)) as scorer:
        for example in watchdog.paced(examples):
            [score] = scorer.score([rewards.gold_response(example)], [example])
            if score.outcome == Outcome.CRASHED:
                fix = _OWN_PROMPTS if example.place.startswith(BUILTIN) else "Mend it."
                raise UserError(
                    f"The reward {name!r} crashes on the data's own answers, at {example.place}: {score.cause}. {fix}"
                )
            if example.answers:
                scores[example.place] = score
            if time.monotonic() > deadline:
                break
    refused = [place for place, score in scores.items() if score.outcome != Outcome.RIGHT]
    grades = {score.reward for score in scores.values() if "acc" not in score.parts} - {algorithm.reward_wrong, 0, -1}
    if grades and len(refused) == len(scores):
        log.info("The reward %r gives grades, and no gold answer reaches reward_right. So no accuracy is logged.", name)
        return True
    text = f"The reward {name!r} does not accept {len(refused)} of {len(scores)} gold answers: {abridged(refused, 3)}."
    if not is_own and len(refused) > len(scores) / 2:
        raise UserError(f"{text} Pass the --algorithm.reward that suits the data.")
    if refused:
        log.warning("%s", text)
    return False


def _has_gap(example: Example) -> bool:
    """Whether the row's answer is what a table holds in place of a missing value."""
    if example.answers:
        return any(answer.strip().lower() in _GAPS for answer in example.answers)
    model = example.row.get("reward_model")
    truth = model.get("ground_truth") if isinstance(model, Mapping) else None
    return truth is None or isinstance(truth, str)


def _media_fields(example: Example) -> set[str]:
    turns = () if isinstance(example.prompt, str) else example.prompt
    return {name for fields in (example.row, *turns) for name, value in fields.items() if _is_media(name, value)}


def _is_media(name: str, value: Any) -> bool:
    """Whether a field is filled, and has the name of a medium or the form in which `datasets` stores one."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, Mapping) and isinstance(first.get("bytes"), bytes):
        return True
    return isinstance(value, str | bytes | list | Mapping) and bool(value) and bool(_MEDIA.fullmatch(str(name)))
