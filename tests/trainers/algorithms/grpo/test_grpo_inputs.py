"""GRPO's rows and rewards: what preflight says of them, and what a resume notices."""

import hashlib
import json
import math
from pathlib import Path

import pytest

import registry
import trainers
from registry import GRPO
from robots import UserError
from tests import helpers
from tests.helpers import column, edit_json
from tests.language import write_lines
from trainers.algorithms.grpo.examples import try_gold, unusable
from trainers.algorithms.rl import rewards
from trainers.checkpoint.manifest import checksum
from trainers.cli import main
from trainers.data.sources.prompts.rows import example_of

RUN = trainers.Run("run")
SMALL = ("--batch-size=2", "--algorithm.responses-per-prompt=2", "--algorithm.max-response-tokens=2", "--num-workers=1")


def row(truth="1", source="openai/gsm8k", text="One?", **more):
    prompt = [{"role": "user", "content": text}]
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": truth}, **more}


def train(*flags):
    files = "--data.train-files=t.jsonl", "--data.val-files=v.jsonl"
    return helpers.train("--run-dir=run", *files, *SMALL, *flags, entry="qwen3_4b_grpo_gsm8k")


def problems(bad, **settings):
    return " ".join(
        unusable(GRPO(**settings), [example_of(row(images=[], video=None), "good"), example_of(bad, "bad")])
    )


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (row(math.inf), "NaN or infinite at bad."),
        (row(["1", "NaN"]), "NaN or infinite at bad."),
        (row(None), "NaN or infinite at bad."),
        ({"prompt": "p", "solutions": [math.nan]}, "NaN or infinite at bad."),
        (row({"target": ["Paris"]}), "neither text nor a number at bad."),
        (row([[1], [2]]), "neither text nor a number at bad."),
        (row('{"inputs": []}', "apps"), "against tests, as bad need"),
    ],
)
def test_an_answer_that_only_a_users_reward_can_read(bad, complaint, caplog):
    assert complaint in problems(bad)
    assert problems(bad, reward="mine") == problems(bad, reward_file="mine.py") == ""
    assert ("infinite: bad." in caplog.text) == ("NaN" in complaint)


@pytest.mark.parametrize(
    "more",
    [
        {"videos": [{"video": "a.mp4"}]},
        {"audio_path": "a.wav"},
        {"figure": {"bytes": b"PNG", "path": None}},
        {"prompt": [{"role": "user", "content": "What is this?", "images": ["a.png"]}]},
    ],
)
def test_media_are_refused_under_any_reward(more):
    assert "1 rows have pictures, videos or sound" in problems(row(**more), reward="mine")


def test_a_part_of_a_turn_that_is_not_text_is_refused():
    with pytest.raises(ValueError, match="shown no image"):
        example_of(row(text=[{"type": "image_url", "image_url": {}}, {"type": "text", "text": "This?"}]), "")


def test_a_guessed_form_is_said_unless_the_user_has_chosen(caplog):
    assert problems(row(source="mine"), reward="gsm8k") == caplog.text == ""
    assert problems(row(source="mine")) == ""
    assert "tells the form of their answer: bad." in caplog.text


@pytest.mark.parametrize("failure", ["time.sleep(60)", "os._exit(1)"])
def test_preflight_gives_a_reward_up_at_its_first_crash(failure):
    Path("score.py").write_text(f"import os, time\ndef compute_score(**_):\n open('calls', 'a').write('x'); {failure}")
    algorithm = GRPO(reward_file="score.py", reward_seconds=0.3)
    with pytest.raises(UserError, match="crashes"):
        try_gold(algorithm, rewards.of(algorithm), [example_of(row({"a": 1}), f"row {own}") for own in range(50)])
    assert Path("calls").read_text() == "x"


def test_a_resume_sees_every_field_of_every_row_and_may_have_more_epochs(capsys):
    rows = [row(extra_info={"level": level}) for level in range(4)]
    write_lines("t.jsonl", rows), write_lines("v.jsonl", rows[:1])
    assert train("trainer.total_epochs=2", "--num-train-steps=3") == 0
    resume = "--resume", "--dry-run", "trainer.total_epochs=9", f"--num-train-steps={10**12}"
    for file, changed in (("t", [*rows[:3], row(extra_info={"level": 9})]), ("v", [row("2")]), ("v", rows[:2])):
        assert train(*resume, f"--data.{'train' if file == 't' else 'val'}-files={write_lines('new', changed)}") == 2
        assert "the content of the data" in capsys.readouterr().err
    reordered = write_lines("moved", [dict(reversed(own.items())) for own in rows])
    assert train(*resume, f"--data.train-files={reordered}", "--save-interval=1", "--keep-period=1") == 0
    said = capsys.readouterr().out
    assert "at step 18" in said
    assert "keeps up to" not in said
    assert train(*resume, "trainer.total_epochs=1") == 2
    assert "larger --algorithm.max-epochs" in capsys.readouterr().err
    assert registry.fingerprint(RUN.config) != registry.fingerprint(
        registry.override(RUN.config, ["algorithm.max_epochs=3"])
    )


def test_a_run_of_the_first_release_keeps_its_rewards_and_rows(monkeypatch):
    rows = [row("nan", "math_dapo", images=["a.png"]), row("2", "math_dapo")]
    write_lines("t.jsonl", [row()] * 2), write_lines("v.jsonl", [row()])
    assert train("--num-train-steps=1") == 0
    write_lines("t.jsonl", rows)

    def as_released(manifest):
        content = json.dumps([[own["prompt"], [own["reward_model"]["ground_truth"]]] for own in rows], sort_keys=True)
        manifest["data_fingerprint"] = hashlib.sha256(content.encode()).hexdigest()[:32]
        del manifest["prompt_rules"]
        manifest["sha256"] = checksum(manifest)

    edit_json(RUN.checkpoint / "manifest.json", as_released)
    monkeypatch.setitem(rewards.BUILT_IN, "boxed_math", rewards.leading_integer)  # which needs no worker
    monkeypatch.setitem(rewards.BUILT_IN, "answer_line", None)
    monkeypatch.setattr("trainers.algorithms.grpo.algorithm.try_gold", lambda *_: False)
    assert train("--resume", "--num-train-steps=2") == train("--resume", "--num-train-steps=3") == 0
    assert column(RUN, "crashed_responses") == [0, 0, 0]
    write_lines("v.jsonl", [row("2")])
    assert train("--resume", "--dry-run", "--num-train-steps=4") == 2


@pytest.mark.slow
def test_a_reward_file_logs_its_parts_and_fails_the_run_once_it_always_crashes(capsys):
    Path("score.py").write_text(
        """import os
open("ran", "w").close()
def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert solution_str == "#### 0" or not os.path.exists("broken")
    return {"score": 0.5, "level": ground_truth["level"]}
"""
    )
    write_lines("t.jsonl", [row({"level": level}) for level in range(4)]), write_lines("v.jsonl", [row({"level": 7})])
    flags = "custom_reward_function.path=score.py", "data.shuffle=False", "--resume-or-start"
    assert train(*flags) == 0
    assert (column(RUN, "reward/level"), column(RUN, "val_reward/level")) == ([0.5, 2.5], [7, 7])

    Path("ran").unlink()
    assert main(["verify", "run"]) == main(["show", "run"]) == 0
    assert main(["train", "run", "--resume", "--dry-run"]) == 2
    assert "pass it with --algorithm.reward-file" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert main(["train", "run", "--resume", "--dry-run", "--algorithm.reward-file=score.py"]) == 0

    Path("broken").touch()
    assert train(*flags, "--num-train-steps=3") == train(*flags, "--num-train-steps=9") == 1
    assert "crashed on every response of the last 3 step(s)" in capsys.readouterr().err
    assert (RUN.state, RUN.steps[-1]) == ("failed", 4)
