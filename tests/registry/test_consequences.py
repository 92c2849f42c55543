import pytest

import registry
from registry.consequences import consequences


@pytest.mark.parametrize(
    ("entry", "flags", "expected"),
    [
        ("pi0_libero", "--data.no-use-delta-joint-actions", ["statistics need recomputing"]),
        ("pi0_aloha", "--model.action-horizon 25", ["borrowed statistics may no longer fit"]),
        ("pi0_libero", "--model.action-dim 16", ["Old checkpoints no longer load"]),
        ("pi0_libero", "--model.tokenizer builtin:bytes", ["Old checkpoints no longer load"]),
        ("pi0_libero_low_mem_finetune", "--model.freeze=[]", ["cannot be resumed"]),
        ("pi0_libero", "--num-train-steps 60000", ["ends at step 60000, and the decay at 30000"]),
        ("pi05_libero", "--num-train-steps 5000", ["within the warm-up"]),
        ("pi0_libero", "--batch-size 16 --micro-batch-size 5", ["0.5 times as many samples", "does not divide"]),
        ("demo", "--seed 1", ["val_loss is not comparable"]),
        ("pi0_libero", "--num-train-steps 60000 --lr-schedule.decay-steps 60000", []),
        ("pi05_libero", "--num-train-steps 60000", []),
        ("pi0_aloha_sim", "--lr-schedule.peak-lr 1e-4", []),
        ("pi0_libero", "--seed 1 --backend torch --model.tokenizer ./copy.model", []),
    ],
)
def test_consequences_of_a_change(entry, flags, expected):
    old = registry.get(entry)
    found = consequences(registry.flatten(old), registry.flatten(registry.override(old, flags.split())))
    assert len(found) == len(expected)
    assert all(part in text for part, text in zip(expected, found, strict=True))
