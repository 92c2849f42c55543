import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import pytest

from registry import GRPO, user_code
from robots import UserError
from tests.vectors import REFERENCE
from trainers.algorithms.rl import rewards
from trainers.algorithms.rl.scoring import Outcome, Score, Scorer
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


@pytest.mark.parametrize(
    ("reward", "response", "gold", "verdict"),
    [
        ("answer_line", "Answer: 3?\nNo.\n**Final answer:** $1,250$.\nDone in 2 steps", "1250", True),
        ("answer_line", "**Answer**:\n\\boxed{\\frac{1}{2}}", "0.5", True),
        ("answer_line", "Answer: \\(2\\sqrt{2}\\)", "\\sqrt{8}", True),
        ("answer_line", "Answer: -7 degrees", "-7", True),
        ("answer_line", "Answer: 18 or 19", "18", False),
        ("answer_line", "Answer: 18, 19", "18", False),
        ("answer_line", "Answer: 18\nAnswer: 180", "18", False),
        ("answer_line", "It is 18", "18", None),
        ("answer_tag", "<answer>1</answer> or rather <answer>\n Paris. </answer>", "Paris", True),
        ("answer_tag", "<answer>12</answer>", "21", False),
        ("answer_tag", "<answer>12", "12", None),
    ],
)
def test_an_answer_on_a_line_or_in_a_tag(reward, response, gold, verdict):
    assert rewards.named(reward)(response, example(gold)) is verdict


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_rewards_import_from_where_the_first_release_had_them():
    from trainers.grpo import rewards as then

    assert then is rewards


def scored(algorithm, responses, row=None):
    examples = [attrs.evolve(example("1"), row=row or {})] * len(responses)
    with contextlib.closing(Scorer(rewards.of(algorithm), algorithm, 1)) as scorer:
        return scorer.score(responses, examples)


def test_a_crash_names_the_users_line_and_not_a_librarys():
    Path("judges.py").write_text(
        "import json, trainers\ndef parsed(text):\n    return json.loads(text)\n"
        "trainers.register_reward('parses')(lambda text, _: parsed(text)['a'])"
    )
    try:
        user_code._run_file(Path("judges.py").resolve())
        in_library, in_own = scored(GRPO(reward="parses"), ["{", "{}"])
    finally:
        del sys.modules[user_code.config_modules.pop().__name__]
    assert (in_library.cause[-12:], in_own.cause[-12:]) == ("/judges.py:3", "/judges.py:4")


def test_verls_reward_gets_its_arguments_and_gives_its_parts():
    Path("rewards").mkdir()
    Path("rewards/beside.py").write_text("WEIGHT = 2")
    Path("rewards/judge.py").write_text(
        """import threading
from beside import WEIGHT
LOCK = threading.Lock()
async def judge(solution_str, extra_info, ground_truth, data_source, bonus):
    with LOCK:
        hit = ground_truth[data_source] == int(solution_str)
    return {"score": WEIGHT * hit - extra_info["cost"] + bonus, "acc": hit, "length": len(solution_str), "pred": "x"}
"""
    )
    algorithm = GRPO(reward_file="rewards/judge.py", reward_function="judge", reward_kwargs='{"bonus": 0.25}')
    row = {"data_source": "s", "reward_model": {"ground_truth": {"s": 12}}, "extra_info": {"cost": 2}}
    right, wrong, crashed = scored(algorithm, ["12", "3", "?"], row)
    assert right == Score(0.25, Outcome.RIGHT, parts={"acc": 1, "length": 2})
    assert wrong == Score(-1.75, Outcome.WRONG, parts={"acc": 0, "length": 1})
    assert crashed.cause.endswith("judge.py:6")
    assert "beside" not in sys.modules


@pytest.mark.parametrize(
    ("source", "settings", "complaint"),
    [
        ("import no_such_module", {}, r"ModuleNotFoundError at .*score\.py:1"),
        ("def compute_scores(): ...", {}, "Did you mean compute_scores"),
        ("def compute_score(response, truth): ...", {}, "is called with the keywords data_source"),
        ("", {"reward": "gsm8k"}, "two rewards"),
        ("", {"reward_file": "absent.py"}, "absent.py is not a file"),
        ("", {"reward_file": None, "reward_function": "f"}, "Pass --algorithm.reward-file"),
    ],
)
def test_a_reward_file_that_cannot_work_is_refused(source, settings, complaint, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("score.py").write_text(source)
    with pytest.raises(UserError, match=complaint):
        rewards.of(GRPO(**{"reward_file": "score.py"} | settings))("", example("1"))
