"""Every kind of schedule is a pure function of the step, and is the rate that a run uses."""

import math

import pytest

import registry
import trainers
from tests.contracts.kinds import SCHEDULES, tiny_with
from tests.helpers import column


@pytest.mark.parametrize("tag", SCHEDULES)
def test_a_schedule(tag):
    config = tiny_with("model", "my_lab.conv", f"--lr-schedule.type={tag}", "--num-train-steps=3")
    steps, stored = [0, 1, 2, 1000, 100_000], registry.from_json(registry.to_json(config)).lr_schedule
    rates = [config.lr_schedule.learning_rate(step) for step in steps]
    assert all(0 <= rate < math.inf for rate in rates)
    assert [stored.learning_rate(step) for step in reversed(steps)] == rates[::-1]
    assert column(trainers.train(config), "learning_rate") == pytest.approx(rates[:3], rel=1e-12)
