import re
import shlex

import pytest

import registry

BASE = registry.get("pi05_libero")


@pytest.mark.parametrize(
    ("path", "value", "spellings"),
    [
        ("model.action_horizon", 7, ["--model.action-horizon 7", "--model.action_horizon=7", "model.action-horizon=7"]),
        ("lr_schedule.peak_lr", 1e-4, ["--lr-schedule.peak-lr 1e-4", "lr_schedule.peak_lr=0.0001"]),
        (
            "wandb_enabled",
            False,
            ["--no-wandb-enabled", "--wandb-enabled=False", "wandb_enabled=false", "--wandb_enabled False"],
        ),
        ("model.pi05", False, ["--model.no-pi05", "--no-model.pi05", "--model.pi05=False"]),
        ("resume", True, ["--resume", "--resume=True", "--resume seed=42"]),
        ("ema_decay", None, ["--ema-decay None", "ema_decay=None"]),
        ("exp_name", "007", ["--exp-name 007", "exp_name=007"]),
        ("data.default_prompt", "a=b [c]", ["--data.default-prompt 'a=b [c]'", "'data.default_prompt=a=b [c]'"]),
        ("seed", 2, ["--seed 1 --seed 2"]),
        (
            "data.state_keys",
            ["a.b", "c"],
            [
                "--data.state-keys a.b c",
                "--data.state-keys a.b c seed=42",
                "--data.state-keys=[a.b,c]",
                "\"--data.state_keys=['a.b', 'c']\"",
                "--data.state-keys [a.b, c]",
            ],
        ),
        ("data.state_keys", [], ["--data.state-keys=[]", "--data.state-keys"]),
        ("data.robot", "droid", ["--data.robot droid"]),
        ("policy_metadata", {"a": [1]}, ["""--policy-metadata '{"a": [1]}'""", "\"policy_metadata={'a': [1]}\""]),
        ("data.use_delta_joint_actions", True, ["--data.extra-delta-transform", "--data.use-delta-joint-actions"]),
        ("model.dtype", "float32", ["--pytorch-training-precision float32"]),
    ],
)
def test_every_spelling_gives_the_same_config(path, value, spellings):
    expected = registry.with_values(BASE, {path: value})
    assert expected != BASE
    for spelling in spellings:
        assert registry.override(BASE, shlex.split(spelling)) == expected, spelling


def test_another_kind_of_schedule_keeps_the_shared_fields():
    config = registry.override(BASE, ["--lr-schedule.timescale", "5", "--lr-schedule.type", "rsqrt"])
    assert config.lr_schedule == registry.RsqrtSchedule(warmup_steps=10_000, peak_lr=5e-5, timescale=5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--batch-sise 3", "Did you mean --batch-size"),
        ("--peak-lr 3", "Did you mean --lr-schedule.peak-lr?"),
        ("--batch 3", "--batch is not a flag"),
        ("--name other", "--name is not a flag"),
        ("--batch-size 1e3", "must be a whole number, not '1e3'"),
        ("--batch-size", "needs a value"),
        ("--seed --resume", "--seed needs a value"),
        ("--resume=yes", "must be True or False"),
        ("--no-resume=True", "takes no value"),
        ("--model.freeze=[vison]", "'vision'"),
        ("--data.state-keys=[a", "must be a list"),
        ("--data.default-prompt pick up", "'up' belongs to no flag"),
        ("--data.robot alohaa", "Did you mean aloha?"),
        ("--optimizer.eps inf", "finite"),
        ("--lr-schedule.timescale 5", "not a field of CosineSchedule"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(registry.ConfigError, match=re.escape(message)):
        registry.override(BASE, line.split())


def test_mistakes_are_reported_together():
    with pytest.raises(registry.ConfigError) as raised:
        registry.override(BASE, ["--sead", "1", "--batch-size", "x", "--lr-schedule.peak-lr", "-1"])
    assert len(raised.value.problems) == 3
