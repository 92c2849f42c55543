import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from registry import GRPO
from tests.vectors import REFERENCE
from trainers.algorithms.rl import rewards
from trainers.algorithms.rl.scoring import Outcome, Scorer
from trainers.data.interface import Example

CASES = [json.loads(line) for line in (REFERENCE.parent / "grpo/reward_cases.jsonl").read_text().splitlines()]
IN_ANOTHER_FORMAT = ("no_marker", "no_marker_sentence", "boxed_only", "answer_is", "bare_number")


def example(*answers):
    return Example(prompt="", answers=answers, reward="boxed_math", row={}, place="here")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_no_false_answer_is_accepted_and_every_right_one_in_the_asked_format_is(case):
    style, _, name = case["id"].partition(".")
    verdicts = {
        "hash": rewards.gsm8k(case["response"], example(case["ground_truth"])),
        "boxed": rewards.boxed_math(case["response"], example(*case["solutions"])),
    }
    if case["correct"] is False:
        assert not any(verdicts.values())
    elif case["correct"]:
        assert verdicts[style] is (None if name in IN_ANOTHER_FORMAT else True)
    elif name == "cut_off":
        assert verdicts[style] is None


@pytest.mark.parametrize("answer", ["18 or 19", "18 million", "18k", "18,5", "18 + 1", "18^2", "180", "1,8", "18 \\pi"])
def test_a_number_that_only_begins_like_the_answer_is_not_it(answer):
    assert not rewards.gsm8k(f"#### {answer}", example("18"))


def test_a_leading_integer_is_read_whole():
    assert [rewards.leading_integer(text, example("1")) for text in (" 1.\n2", " 12", " 1.5", "one")] == [
        True,
        False,
        False,
        None,
    ]


def test_what_a_model_writes_is_never_run():
    code = "__import__('pathlib').Path('ran').touch()"
    for text in (code, f"\\text{{{code}}}", f"1+{code}", f"\\mathrm{{{code}}}", f"\\{{{code}\\}}", f"x={code}"):
        assert not rewards.boxed_math(f"\\boxed{{{text}}}", example("1"))
    assert not Path("ran").exists()


def test_wrong_unparsed_and_crashed_are_told_apart_off_the_main_thread():
    def reward(response, _):
        if response == "endless":
            sum(range(10**15))  # native code, which no Python signal handler would interrupt
        if response == "fatal":
            os._exit(3)
        return {"right": True, "wrong": False, "none": None, "half": 0.5, "nan": float("nan")}[response]

    responses = ["endless", "right", "fatal", "wrong", "none", "half", "nan", "raises"]
    scorer = Scorer(reward, GRPO(reward_right=5, reward_wrong=-5, reward_seconds=1), processes=1)
    with contextlib.closing(scorer), ThreadPoolExecutor(1) as thread:
        scores = thread.submit(scorer.score, responses, [example("1")] * len(responses)).result()
    assert [score.reward for score in scores] == [-5, 5, -5, -5, -5, 0.5, -5, -5]
    right, wrong, unparsed, crashed = Outcome
    assert [score.outcome for score in scores] == [crashed, right, crashed, wrong, unparsed, wrong, crashed, crashed]
    assert (scores[0].cause, scores[-1].cause[:18]) == ("it took over 1 s", "KeyError('raises')")
