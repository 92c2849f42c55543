"""Whole GRPO runs, through the commands."""

import importlib.metadata
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import trainers
from tests import helpers
from tests.helpers import ROOT, column, command, edit_json, flip_byte, outcome, read_until, start
from tests.language import save_model, write_lines
from trainers.algorithms.grpo import updates
from trainers.cli import main
from trainers.data.sources.prompts.rows import GSM8K_INSTRUCTION

QWEN3, RUN = "qwen3_4b_grpo_gsm8k", trainers.Run("run")
GSM8K = ROOT.parent / "shared/data/gsm8k"
RAW = {"question": "What is 1,000 + 1?", "answer": "It is <<1000+1=1001>>\n#### 1,001"}


def train(*flags, entry=QWEN3):
    return helpers.train("--run-dir=run", *flags, entry=entry)


def assert_close(run, other, rtol):
    for name in ("reward", "response_tokens", "grad_norm", "entropy", "param_norm", "val_reward"):
        np.testing.assert_allclose(column(run, name), column(other, name), rtol=rtol, err_msg=name)
    np.testing.assert_allclose(column(run, "loss"), column(other, "loss"), atol=1e-6)


def as_verl(rows, path):
    table = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"{row['question']} {GSM8K_INSTRUCTION}"}],
            "reward_model": {"style": "rule", "ground_truth": row["answer"].rpartition("#### ")[2].replace(",", "")},
        }
        for row in rows
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path)
    return path


@trainers.register_reward("starts_low")
def starts_low(response, example):
    return response[:1] < "5" if example.row["answer"] != "#### 2" else None


@pytest.mark.parametrize("entry", ["qwen_grpo", QWEN3, "smollm_grpo"])
def test_every_entry_trains_and_shows_its_sizes_and_responses(entry, capsys):
    assert train(entry=entry) == main(["verify", "run"]) == main(["show", entry]) == 0
    assert "A step: 12 prompts x" in capsys.readouterr().out
    assert min(column(RUN, "grad_norm")) > 0
    assert max(column(RUN, "sampler_gap")) < 1e-5
    assert len(column(RUN, "val_reward")) == 2
    samples = [json.loads(line) for line in (RUN.path / "samples.jsonl").read_text().splitlines()]
    assert {(row["step"], row["split"]) for row in samples} == {
        (0, "validation"),
        (1, "training"),
        (2, "training"),
        (2, "validation"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean"])
def test_the_micro_batch_and_the_samplers_room_do_not_change_the_result(aggregation):
    flags = (
        f"--algorithm.aggregation={aggregation}",
        "--algorithm.entropy-coef=0.01",
        "--algorithm.passes-per-rollout=2",
    )
    assert (
        train(*flags) == train(*flags, "--run-dir=cut", "--micro-batch-size=7", "--algorithm.responses-at-once=11") == 0
    )
    assert_close(trainers.Run("cut"), RUN, rtol=1e-4)


@pytest.mark.slow
def test_skipping_flat_groups_changes_nothing_and_a_users_reward_is_learnt(monkeypatch):
    flags = ["--algorithm.reward=starts_low", "--algorithm.reward-noise=0", "--algorithm.kl-coef=0"]
    flags += ["--num-train-steps=14", "--algorithm.max-response-tokens=2", "--lr-schedule.peak-lr=3e-3"]
    assert train(*flags) == 0
    assert column(RUN, "reward")[-1] > column(RUN, "reward")[0] + 0.3

    monkeypatch.setattr(updates.Updater, "_matters", lambda *_: True)
    assert train(*flags, "--run-dir=all") == 0
    everything = trainers.Run("all")
    assert sum(column(RUN, "trained_tokens")) < 0.9 * sum(column(everything, "trained_tokens"))
    for name in ("reward", "grad_norm", "param_norm"):
        np.testing.assert_allclose(column(RUN, name), column(everything, name), rtol=1e-4)


def test_a_rollout_without_any_advantage_still_finishes():
    assert train("--algorithm.reward-noise=0", "--algorithm.kl-coef=0") == 0
    assert (RUN.latest["flat_group_share"], RUN.latest["trained_tokens"], RUN.latest["grad_norm"]) == (1, 0, 0)


@pytest.mark.parametrize("lora", ["None", "4"])
def test_a_resume_is_exact_and_rereads_the_reference_by_its_hash(lora, capsys):
    save_model("model")
    flags = ("--weight-loader.params-path=./model", f"--model.lora-rank={lora}", "--resume-or-start")
    assert train(*flags, "--run-dir=unbroken", "--num-train-steps=2") == train(*flags, "--num-train-steps=1") == 0
    shutil.move("model", "moved")
    assert train(*flags, "--weight-loader.params-path=./moved") == 0
    ours, theirs = outcome(RUN), outcome(trainers.Run("unbroken"))
    assert (ours["arrays"], ours["rows"][-1]) == (theirs["arrays"], theirs["rows"][-1])
    assert RUN.latest["kl"] > 0
    assert not any("reference" in name for tree in ours["arrays"].values() for name in tree)

    flip_byte(next(Path("moved").glob("*.safetensors")))
    assert train(*flags, "--weight-loader.params-path=./moved", "--num-train-steps=3") == 2
    assert "weights that the run started from" in capsys.readouterr().err
    assert (
        train("--run-dir=next", "--weight-loader.params-path=./run", f"--model.lora-rank={lora}", "--num-train-steps=1")
        == 0
    )


def test_every_mistake_is_reported_together_and_bad_lines_are_named(capsys):
    save_model("model")
    next(Path("model").glob("*.safetensors")).unlink()
    boba = {"prompt": "p", "solutions": ["\\boxed{1}"]}
    write_lines(
        "a.jsonl", [RAW, "{oops", "", RAW | {"answer": "7"}, boba | {"solutions": []}, boba | {"prompt": " "}, "[1]"]
    )
    flags = ["--data.train-files", "a.jsonl", "no/such.parquet", "--backend=jax", "--weight-loader.params-path=./model"]
    assert train(*flags, "--algorithm.prompts-per-update=5", "--algorithm.reward=gsm8", "--dry-run") == 2
    error = capsys.readouterr().err
    for expected in (
        *(
            "Torch only",
            "--algorithm.prompts-per-update 4",
            "Did you mean gsm8k",
            "lacks shards",
            "such.parquet is not a file",
        ),
        *(
            "line 2, 7: not a JSON",
            "line 4: answer does not end",
            "line 5: solutions is empty",
            "line 6: prompt is empty",
        ),
    ):
        assert expected in error
    assert not RUN.path.exists()


def test_a_reward_is_tried_on_the_gold_answers(capsys):
    assert train("--algorithm.reward=boxed_math") == 2
    assert "does not accept 81 of 81 gold answers" in capsys.readouterr().err
    write_lines("a.jsonl", [{"prompt": "p", "solutions": ["1"]}])
    assert train("--algorithm.reward=starts_low", "--data.train-files=a.jsonl") == 2
    assert "crashes on the data's own answers, at a.jsonl, line 1: KeyError('answer')" in capsys.readouterr().err


def test_models_that_do_not_fit_are_refused(capsys):
    save_model("model")
    for change, complaint in (
        ({"intermediate_size": 64}, "is [48, 32], not [64, 32]"),
        ({"model_type": "gpt2"}, "'gpt2' model"),
    ):
        edit_json("model/config.json", lambda config, change=change: config.update(change))
        assert train("--weight-loader.params-path=./model") == 2
        assert complaint in capsys.readouterr().err
    assert main(["compute-norm-stats", "qwen_grpo"]) == 2


def test_long_prompts_are_counted_and_dropped_and_epochs_end_the_run(capsys):
    write_lines("a.jsonl", [RAW] * 25 + [RAW | {"question": "long " * 50}] * 2)
    flags = (
        "--data.train-files=a.jsonl",
        "data.max_prompt_length=200",
        "trainer.total_epochs=1",
        "--num-train-steps=9",
    )
    assert train(*flags, "data.filter_overlong_prompts=False") == 2
    assert train(*flags) == 0
    assert "2 of 27 training prompts are over 200 tokens, and are dropped: a.jsonl, line 26" in capsys.readouterr().out
    assert (RUN.steps, RUN.state) == ([2], "finished")


def test_real_gsm8k_trains_alike_as_raw_lines_and_as_verls_parquet(capsys):
    if not GSM8K.is_dir():
        pytest.skip("GSM8K is not in ../shared/data/gsm8k")
    raw = [GSM8K / "train.jsonl", GSM8K / "test.jsonl"]
    parquet = [as_verl(map(json.loads, file.read_text().splitlines()), f"{file.stem}.parquet") for file in raw]
    for name, (training, validation) in (("run", raw), ("verl", parquet)):
        assert (
            train(f"data.train_files={training}", f"data.val_files={validation}", f"--run-dir={name}", "--batch-size=2")
            == 0
        )
    assert "gold answers" not in capsys.readouterr().out
    assert outcome(RUN) == outcome(trainers.Run("verl"))


def test_an_antlr_that_breaks_the_reward_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "4.9.3")
    assert train("--dry-run", entry="qwen_grpo") == 2
    assert "pip install antlr4-python3-runtime==4.13.2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_kills_and_a_signal_during_a_rollout_leave_no_mark_and_wandb_gets_responses():
    flags = ("--resume-or-start", "--num-train-steps=10", "--save-interval=2", "--algorithm.max-response-tokens=300")
    rng = random.Random(0)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        with start(*flags, "--run-dir=run", "--wandb-enabled", entry="qwen_grpo") as process:
            read_until(process, "grad_norm")
            finished = RUN.latest["step"]
            time.sleep(0.05 if number == signal.SIGTERM else 2 * rng.random())
            process.send_signal(number)
            process.communicate(timeout=60)
        if number == signal.SIGTERM:
            assert (process.returncode, RUN.steps[-1]) == (143, finished)
            assert list(RUN.path.glob("wandb/*/files/media/table/samples*"))
    assert train(*flags, entry="qwen_grpo") == train(*flags, "--run-dir=unbroken", entry="qwen_grpo") == 0
    assert outcome(RUN) == outcome(trainers.Run("unbroken"))
    assert (RUN.path / "samples.jsonl").read_text() == Path("unbroken/samples.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_two_workers_match_one_with_unequal_shares_and_a_users_reward():
    Path("mine.py").write_text("import trainers\ntrainers.register_reward('mine')(lambda text, _: text[:1] < '5')")
    flags = ["--algorithm.reward=mine", "--algorithm.reward-noise=0", "--micro-batch-size=4", "--num-train-steps=3"]
    flags += ["--algorithm.prompts-per-update=3"]
    for more in (["--run-dir=run"], ["--run-dir=two", "--cluster.workers=2", "--fsdp-devices=2"]):
        result = command(
            *helpers.train_args(*flags, *more, entry=QWEN3), env=os.environ | {"TRAINBOOK_CONFIGS": "mine.py"}
        )
        assert result.returncode == 0, result.stderr
    assert_close(trainers.Run("two"), RUN, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_two_workers_run_a_reward_file_and_average_parts_that_only_one_has():
    Path("score.py").write_text("def compute_score(ground_truth, **_): return {'score': 1, f'is_{ground_truth}': 1}")
    write_lines("a.jsonl", [RAW | {"answer": f"#### {number}"} for number in (1, 200)])
    flags = ["--algorithm.reward-file=score.py", "--data.train-files=a.jsonl", "--batch-size=2", "--num-workers=1"]
    result = command(*helpers.train_args(*flags, "--run-dir=run", "--cluster.workers=2", entry=QWEN3))
    assert result.returncode == 0, result.stderr
    assert [RUN.latest[name] for name in ("reward", "reward/is_1", "reward/is_200")] == [1, 1, 1]


@pytest.mark.slow
def test_smollm_learns_its_sums():
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    # The Hub's own client decides whether to skip, so that a defect of `fetch` cannot.
    ask = "import huggingface_hub as hub; hub.hf_hub_download('HuggingFaceTB/SmolLM2-135M-Instruct', 'config.json')"
    if (asked := command("python", "-c", ask, env=online | {"HF_HOME": "asked"})).returncode:
        pytest.skip(f"the Hub does not serve SmolLM2: {asked.stderr[-200:]}")
    fetched = command("trainbook", "fetch", "smollm_grpo", env=online)
    assert fetched.returncode == 0, fetched.stderr
    result = command("train", "smollm_grpo", "--run-dir=run")
    assert result.returncode == 0, result.stderr
    first, *_, last = column(RUN, "val_sampled_accuracy")
    assert first < 0.6
    assert last > 0.9
