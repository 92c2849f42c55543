"""DAPO, GSPO, importance weights, top-k and top-p, and pass@k. `tests/peers_side.py` has made the vectors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import registry
import trainers
from registry import DAPO, GSPO
from tests import helpers
from tests.helpers import ROOT, column, command, outcome
from tests.language import write_lines
from trainers.algorithms.grpo.on_torch import policy_loss
from trainers.algorithms.grpo.targets import Targets
from trainers.algorithms.rl.advantages import overlong_penalties, token_weights
from trainers.cli import main
from trainers.cli.eval_prompts import pass_at
from trainers.models.causal_lm.on_torch.drawing import draw

VERL = {name[5:]: own for name, own in np.load(ROOT / "tests/reference/rl/vectors.npz").items() if name[:5] == "verl/"}
QWEN3, RUN = "qwen3_4b_grpo_gsm8k", trainers.Run("run")
# Only prompts with an odd answer have responses of both kinds.
REWARD = (
    "def compute_score(solution_str, ground_truth, **_): return int(ground_truth) % 2 == 1 and solution_str[:1] < 'a'"
)
OWN_REWARD = ("--algorithm.reward-file=score.py", "--algorithm.reward-noise=0", "--algorithm.kl-coef=0")
DYNAMIC = ("--algorithm.type=dapo", "--algorithm.sampling-rounds=9", "--algorithm.overlong-tokens=4", *OWN_REWARD)
STRICT = ("--algorithm.type=gspo", "--algorithm.importance-weights=sequence", "--algorithm.top-p=0.9", *OWN_REWARD)


@pytest.fixture(autouse=True)
def reward():
    Path("score.py").write_text(REWARD)


def train(*flags):
    return helpers.train("--run-dir=run", "--resume-or-start", "--num-train-steps=3", *flags, entry=QWEN3)


@pytest.mark.parametrize("level", [None, "token", "sequence"])
@pytest.mark.parametrize(("name", "kind"), [("gspo", GSPO), ("vanilla", DAPO)])
def test_losses_and_gradients_are_verls(name, kind, level):
    settings, mask = kind(importance_weights=level), VERL["mask"] > 0
    weight = token_weights(mask.sum(axis=1), settings.aggregation, 7)[:, None] * mask
    arrays = VERL["new"], VERL["advantage"], weight, VERL["sampled"], VERL["old"]
    new, *targets = (torch.tensor(array[mask]).float() for array in arrays)
    responses = torch.tensor(mask.nonzero()[0])
    loss, _ = policy_loss(
        new.requires_grad_(), new, Targets(*targets, None), settings, responses, by_response=kind is GSPO
    )
    np.testing.assert_allclose(loss.item(), VERL[f"{name}.{level}.loss"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(
        torch.autograd.grad(loss, new)[0], VERL[f"{name}.{level}.gradient"][mask], atol=1e-5, rtol=0
    )


def test_the_overlong_penalty_is_verls():
    settings = DAPO(max_response_tokens=7, overlong_tokens=3, overlong_penalty=0.7)
    np.testing.assert_allclose(-overlong_penalties(VERL["mask"].sum(axis=1), settings), VERL["overlong"], atol=1e-6)
    assert len(set(VERL["overlong"])) == 4


@pytest.mark.parametrize(("top_k", "top_p"), [(3, None), (None, 0.7), (4, 0.8), (None, 1e-9), (99, 1.0)])
def test_top_k_and_top_p_give_transformers_distribution(top_k, top_p):
    logits, rows = torch.tensor([[0.3, 2, -1, 1.5, 0, 1, 9]]), 20_000
    is_end, first = torch.arange(7) == 6, torch.zeros(rows, dtype=torch.long)
    tokens, _ = draw(logits.expand(rows, -1), torch.arange(rows), first, is_end, 1, torch.tensor(2.0), top_k, top_p)
    theirs = transformers.TopKLogitsWarper(top_k or 7)(None, logits.masked_fill(is_end, -torch.inf) / 2)
    expected = transformers.TopPLogitsWarper(top_p or 1.0)(None, theirs).softmax(dim=1)[0]
    assert set(tokens.tolist()) == set(expected.nonzero().flatten().tolist())
    np.testing.assert_allclose(tokens.bincount(minlength=7) / rows, expected, atol=0.012)


def test_a_variant_brings_its_defaults_and_keeps_what_the_entry_has_set():
    dapo = registry.override(registry.get("qwen_grpo"), ["--algorithm.type=dapo"])
    gspo = registry.override(dapo, ["--algorithm.type=gspo"]).algorithm
    assert (dapo.algorithm.clip_high, dapo.algorithm.sampling_rounds, dapo.algorithm.dual_clip) == (0.28, 10, None)
    assert (gspo.clip_high, gspo.sampling_rounds, gspo.reward_right) == (4e-4, None, 5)


def test_verls_overrides_for_them():
    words = """
        algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=7 data.gen_batch_size=1536
        algorithm.filter_groups.metric=acc +reward_model.reward_kwargs.overlong_buffer_cfg.enable=True
        +reward_model.reward_kwargs.overlong_buffer_cfg.len=256 A.actor.policy_loss.loss_mode=gspo A.rollout.top_k=-1
        +reward_model.reward_kwargs.overlong_buffer_cfg.penalty_factor=0.5 A.actor.clip_ratio_c=10.0 A.rollout.top_p=0.9
        algorithm.rollout_correction.rollout_is=token algorithm.rollout_correction.rollout_is_threshold=3
        A.rollout.name=vllm A.rollout.tensor_model_parallel_size=2
    """.replace("A.", "actor_rollout_ref.").split()
    sizes = {"prompts_per_step": 1024, "responses_per_prompt": 5, "prompts_per_update": 256, "kl_coef": 0.001}
    own = {"sampling_rounds": 7, "prompts_per_round": 1536, "overlong_tokens": 256, "overlong_penalty": 0.5}
    own |= {"top_p": 0.9, "importance_weights": "token", "importance_cap": 3.0}
    assert registry.cli([QWEN3, *words]).algorithm == GSPO(**sizes, **own)
    assert registry.cli([QWEN3, *words, "--algorithm.sampler", "vllm"]).algorithm == GSPO(
        **sizes, **own, sampler="vllm", vllm_devices=2
    )


@pytest.mark.parametrize("flags", [DYNAMIC, STRICT], ids=["dapo", "gspo"])
def test_a_resume_is_exact(flags):
    assert train(*flags, "--run-dir=unbroken") == train(*flags, "--num-train-steps=2") == train(*flags) == 0
    ours, theirs = outcome(RUN), outcome(trainers.Run("unbroken"))
    assert (ours["arrays"], ours["rows"][-1]) == (theirs["arrays"], theirs["rows"][-1])
    if flags is DYNAMIC:
        assert min(column(RUN, "sampled_prompts")) > 12
        assert set(column(RUN, "flat_group_share")) == {0}
        assert json.loads(Path("run/3/manifest.json").read_text())["progress"]["prompts"] == sum(
            column(RUN, "sampled_prompts")
        )
    else:
        assert max(column(RUN, "clip_fraction")) > 0.1


def test_dapo_trains_on_when_its_rounds_are_used_up_and_stray_settings_are_refused(capsys):
    assert train("--algorithm.type=dapo", "--num-train-steps=1", "--algorithm.sampling-rounds=2") == 0
    assert (RUN.latest["sampled_prompts"], "still all right or all wrong" in capsys.readouterr().out) == (24, True)
    assert (
        train(
            "--run-dir=other",
            "--algorithm.importance-cap=3",
            "--algorithm.overlong-tokens=17",
            "--algorithm.sampler=vllm",
        )
        == 2
    )
    error = capsys.readouterr().err
    assert all(
        fix in error for fix in ("without --algorithm.importance-weights", "at most max_response", "vllm-python")
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [DYNAMIC, pytest.param(STRICT, marks=pytest.mark.long)], ids=["dapo", "gspo"])
def test_two_workers_match_one(flags):
    assert train(*flags) == 0
    result = command(
        *helpers.train_args(
            *flags, "--num-train-steps=3", "--run-dir=two", "--cluster.workers=2", "--fsdp-devices=2", entry=QWEN3
        )
    )
    assert result.returncode == 0, result.stderr
    for name in ("reward", "response_tokens", "grad_norm", "param_norm"):
        np.testing.assert_allclose(column(trainers.Run("two"), name), column(RUN, name), rtol=1e-4, err_msg=name)


def test_eval_gives_pass_at_k_and_keeps_it_with_the_run(capsys):
    assert [pass_at(2, right, 4) for right in range(5)] == pytest.approx([0, 1 / 2, 5 / 6, 1, 1])
    assert train(*OWN_REWARD, "--num-train-steps=1", "--model.lora-rank=2") == 0
    write_lines("exam.jsonl", [{"question": f"What is {number}?", "answer": f"#### {number}"} for number in range(10)])
    assert main(["eval", "run", "--prompts=exam.jsonl"]) == 2
    assert "Pass --algorithm.reward-file" in capsys.readouterr().err
    report = trainers.evaluate("run", {"algorithm.reward_file": "score.py"}, prompts="exam.jsonl", samples=24)
    one, most = report["passes"]["pass@1"], report["passes"]["pass@24"]
    assert 0 < one["interval"][0] < one["value"] < most["value"] == 0.5
    assert json.loads(next(Path("run").glob("*/1-prompts/results.json")).read_text())["value"] == one["value"]
    assert main(["eval", "run", "--algorithm.reward-file=score.py", "--samples=2"]) == 0
    assert "20 prompts, with 2 samples each" in capsys.readouterr().out


def test_a_stored_config_starts_no_program_on_its_word(capsys):
    config = registry.override(registry.get(QWEN3), ["--algorithm.sampler=vllm", "--algorithm.vllm-python=./theirs"])
    Path("config.json").write_text(registry.to_json(config))
    assert main(["train", "config.json", "--exp-name=x", "--dry-run"]) == 2
    assert "pass it with --algorithm.vllm-python" in capsys.readouterr().err
