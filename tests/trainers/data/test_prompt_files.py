"""Reading files of prompts."""

import bz2
import json
import pickle
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from registry import Prompts
from robots.errors import Findings
from trainers.data.sources.prompts.files import open_examples
from trainers.data.sources.prompts.rows import example_of
from trainers.system import host

ROW = {"prompt": "a\u2028é", "solutions": ["1"]}


def read(content):
    Path("file").write_bytes(content)
    examples = open_examples(Prompts(train_files=("file",)), findings := Findings(), fetch=False)
    return examples and [example.row for example in examples.training], " ".join(findings.problems)


@pytest.mark.parametrize(
    ("source", "prompt", "reward", "is_guess"),
    [
        ("aime24", "Find x.", "answer_line", False),
        ("math_dapo", "End with Answer: \\boxed{N}", "answer_line", False),
        ("math", "Put it within \\boxed{}.", "boxed_math", False),
        ("openai/gsm8k", "Put it within \\boxed{}.", "boxed_math", False),
        ("mine", 'Give the number after "####".', "gsm8k", False),
        ("mine", "The last line is of the form Answer: $Answer", "answer_line", False),
        ("mine", "Reply in <answer> </answer> tags.", "answer_tag", False),
        ("HuggingFaceH4/MATH-500", "#### 1. Problem\nFind x.\nAnswer:", "boxed_math", False),
        ("mine", "Find x.", "boxed_math", True),
        ("taco", "Print Answer: N", "", False),
    ],
)
def test_the_reward_follows_the_prompt_and_then_the_source(source, prompt, reward, is_guess):
    chat = [{"role": "system", "content": [{"type": "text", "text": prompt}]}, {"role": "user", "content": "Go."}]
    example = example_of({"data_source": source, "prompt": chat, "reward_model": {"ground_truth": "1"}}, "")
    assert (example.reward, example.reward_is_guess, example.prompt[0]["content"]) == (reward, is_guess, prompt)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_is_read_as_people_save_it(encoding):
    line = json.dumps(ROW, ensure_ascii=False)
    assert read(f"\r\n{line}\r\n{line}".encode(encoding)) == ([ROW, ROW], "")
    assert read(json.dumps([ROW], indent=1).encode(encoding)) == ([ROW], "")


@pytest.mark.parametrize(
    "content",
    [
        b"prompt\tsolutions\na\t1\n",
        bz2.compress(json.dumps(ROW).encode()),
        pickle.dumps([ROW]),
        json.dumps({"data": [ROW]}, indent=1).encode(),
        '{"prompt": "é"}'.encode("latin-1"),
    ],
    ids=["tsv", "bz2", "pickle", "object", "latin-1"],
)
def test_another_format_is_refused_with_those_that_are_read(content):
    assert "Give parquet, JSON lines" in read(content)[1]


def test_rows_that_memory_cannot_hold_are_refused_however_small_their_file(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 10**6)
    rows = [ROW | {"prompt": "long " * 200}] * 1000
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "packed")
    assert Path("packed").stat().st_size < 10**4
    for content in (Path("packed").read_bytes(), json.dumps(rows).encode()):
        assert "GiB of memory" in read(content)[1]
    assert read(json.dumps(rows[:10]).encode()) == (rows[:10], "")
