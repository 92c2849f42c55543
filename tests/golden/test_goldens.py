"""Tiny runs give the metrics and the weights that are recorded in `runs/`.

A refactor leaves those files alone. After a change that is meant to move the numbers, record them again with
`pytest tests/golden -m '' --record-goldens`.
"""

from pathlib import Path

import pytest

import trainers
from tests.golden.records import assert_matches, one_thread, write_record
from tests.helpers import command, tiny, train_args

IMITATE = (
    *("--num-train-steps=4", "--batch-size=4", "--model.action-horizon=6", "--eval-interval=2"),
    *("--data.val-fraction=0.2", "--algorithm.val-samples=4", "--optimizer.weight-decay=0.01"),
    *("--lr-schedule.warmup-steps=2", "--lr-schedule.decay-steps=4", "--lr-schedule.decay-lr=2e-4"),
)
ON_EACH_BACKEND = {
    "pi0": ("pi0_aloha_sim", *IMITATE),
    "pi05": ("pi05_libero", *IMITATE, "--micro-batch-size=2"),
    "pi05_bfloat16": ("pi05_libero", *IMITATE, "--model.dtype=bfloat16"),
    "pi05_lora": ("libero_sft_lora", *IMITATE),
    "pi0_fast": ("pi0_fast_libero", *IMITATE),
    "pi05_two_workers": ("pi05_libero", *IMITATE, "--cluster.workers=2", "--fsdp-devices=2", "--fsdp-gather=layer"),
}
CASES = {
    **{
        f"{name}_{on}": (*flags, f"--backend={on}")
        for name, flags in ON_EACH_BACKEND.items()
        for on in ("jax", "torch")
    },
    "grpo_kl": ("qwen3_4b_grpo_gsm8k", "--algorithm.kl-coef=0.1", "--algorithm.passes-per-rollout=2"),
    "grpo_whitened": ("qwen_grpo", "--algorithm.entropy-coef=0.01", "--algorithm.aggregation=seq-mean-token-mean"),
    "grpo_lora": ("smollm_grpo", "--model.lora-rank=4", "--algorithm.kl-coef=0.1"),
    "robot_grpo_pi05": ("libero_spatial_grpo_pi05",),
    "robot_grpo_openvla": ("libero_90_grpo_openvlaoft",),
}
QUICK = ("pi05_torch", "grpo_kl", "robot_grpo_openvla")


def train(entry, *flags):
    config = tiny(entry, *flags)
    if not config.cluster.workers:
        with one_thread():
            return trainers.train(config)
    # Ray's native threads outlive its cluster, and can crash the process during a later test.
    result = command(*train_args(*flags, entry=entry))
    assert result.returncode == 0, result.stdout + result.stderr
    return trainers.Run.of(config)


def marks(name):
    return [pytest.mark.slow] * (name not in QUICK) + [pytest.mark.long] * ("two_workers" in name)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in CASES])
def test_a_run_gives_its_golden_metrics_and_weights(name, request):
    run = train(*CASES[name])
    file = Path(__file__).with_name("runs") / f"{name}.json"
    if request.config.getoption("--record-goldens"):
        write_record(run, file)
    assert_matches(run, file)
