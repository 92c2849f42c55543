import re

import attrs
import pytest

import registry
from registry.flat import declared_fields

BASE = registry.get("pi0_aloha")


@pytest.mark.parametrize("name", registry.names())
def test_entry_survives_json_and_the_flat_form(name):
    config = registry.get(name)
    assert registry.from_json(registry.to_json(config)) == config
    assert registry.with_values(registry.TrainConfig(name="other"), registry.flatten(config)) == config


def test_a_union_keeps_its_member():
    config = attrs.evolve(BASE, lr_schedule=registry.RsqrtSchedule(timescale=5))
    assert registry.from_json(registry.to_json(config)).lr_schedule == registry.RsqrtSchedule(timescale=5.0)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("batch_size", 1.9, "batch_size must be a whole number, not 1.9"),
        ("batch_size", True, "batch_size must be a whole number"),
        ("batch_size", 10**9, "batch_size must be at most 1,000,000"),
        ("wandb_enabled", "False", "wandb_enabled must be True or False"),
        ("ema_decay", float("nan"), "ema_decay must be a finite number or None"),
        ("ema_decay", 1.0, "ema_decay must be at least 0 and below 1"),
        ("exp_name", "../elsewhere", "exp_name must be a folder name"),
        ("data.assets.asset_id", "../x", "data.assets.asset_id must be a relative path"),
        ("data.state_keys", "abc", "data.state_keys must be a list"),
        ("data.state_keys", ["a", 1], "data.state_keys.1 must be text"),
        ("data.robot.control_hz", "fast", "data.robot.control_hz must be a finite number"),
        ("lr_schedule.peak_lr", -1, "lr_schedule.peak_lr must be greater than 0"),
        ("lr_schedule.type", "linear", "lr_schedule: No kind of schedule is named 'linear'. Known: constant, cosine"),
        ("optimizer.epss", 1, "optimizer.epss is not a field of AdamW. Did you mean eps?"),
        ("model", 3, "model must be a JSON object"),
        ("model.action_expert_variant", "dummy", "model.action_expert_variant must have the depth"),
        ("seed.x", 3, "seed is a value, not a section"),
    ],
)
def test_a_wrong_value_is_refused_with_its_path(path, value, message):
    with pytest.raises(registry.ConfigError, match=re.escape(message)):
        registry.with_values(BASE, {path: value})


def test_python_gets_the_same_checks():
    with pytest.raises(registry.ConfigError, match="batch_size must be a whole number, not '64'"):
        attrs.evolve(BASE, batch_size="64")
    with pytest.raises(registry.ConfigError, match="cannot be combined"):
        attrs.evolve(BASE, resume=True, overwrite=True)


def test_a_subclass_that_would_lose_fields_in_json_is_refused():
    @attrs.frozen(kw_only=True)
    class Mine(registry.AdamW):
        extra: int = 1

    with pytest.raises(registry.ConfigError, match="optimizer must be"):
        attrs.evolve(BASE, optimizer=Mine())


def test_every_field_has_help_and_says_whether_it_affects_results():
    fields = declared_fields()
    assert all(field.metadata["help"] for field in fields.values())
    assert fields["lr_schedule.peak_lr"].metadata["affects_results"]
    assert not any(fields[path].metadata["affects_results"] for path in ("backend", "micro_batch_size", "num_workers"))
