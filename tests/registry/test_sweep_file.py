import math
import re
import statistics
from pathlib import Path

import pytest

import registry
from registry.distributions import read_distribution
from registry.sweep_file import read_sweep
from tests.helpers import ROOT

EXAMPLE = (ROOT / "examples/my_lab/sweep.yaml").read_text()


def sweep(parameters, head="method: random"):
    Path("sweep.yaml").write_text(f"command: [train, demo]\n{head}\nparameters:\n  {parameters}\n")
    return read_sweep(Path("sweep.yaml"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_example_is_a_grid_of_four_however_it_is_saved(encoding, newline):
    Path("sweep.yaml").write_text(EXAMPLE, encoding, newline=newline)
    found = read_sweep(Path("sweep.yaml"))
    assert (found.arguments, found.metric, found.maximize) == (["stack_cups"], "val_action_error", False)
    assert found.trials(None, 0) == [
        {"lr_schedule.peak_lr": rate, "data.use_delta_joint_actions": delta}
        for rate in (1e-4, 1e-3)
        for delta in (True, False)
    ]


def test_the_command_may_use_wandbs_macros(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    Path("sweep.yaml").write_text(
        "program: .venv/bin/train\nmethod: grid\nparameters: {seed: {min: 1, max: 3}}\n"
        "command: ['${env}', '${program}', demo, --batch-size, 4, '--data.repo-id=${envvar:DATA}/x', '${args_json}']"
    )
    found = read_sweep(Path("sweep.yaml"))
    assert found.arguments == ["demo", "--batch-size", "4", "--data.repo-id=/data/x"]
    assert found.trials(None, 0) == [{"seed": 1}, {"seed": 2}, {"seed": 3}]


@pytest.mark.parametrize(
    ("description", "low", "median", "high"),
    [
        ("{min: 1, max: 9}", 1, 5, 9),
        ("{min: 0.0, max: 1}", 0, 0.5, 1),
        ("{distribution: log_uniform_values, min: 1e-6, max: 1e-2}", 1e-6, 1e-4, 1e-2),
        ("{distribution: log_uniform, min: 0, max: 2}", 1, math.e, math.e**2),
        ("{distribution: inv_log_uniform, min: 0, max: 2}", math.e**-2, 1 / math.e, 1),
        ("{distribution: q_log_uniform_values, min: 16, max: 256, q: 8}", 16, 64, 256),
        ("{distribution: normal, mu: 10, sigma: 0.5}", 7, 10, 13),
        ("{values: [1, 2], probabilities: [0.1, 0.9]}", 1, 2, 2),
    ],
)
def test_random_draws_follow_their_distribution(description, low, median, high):
    values = [trial["x"] for trial in sweep(f"x: {description}").trials(2000, 0)]
    assert low <= min(values) < max(values) <= high
    assert statistics.median(values) == pytest.approx(median, rel=0.25)


def test_random_draws_are_repeatable_and_quantised_ones_are_whole_numbers():
    found = sweep("batch_size: {distribution: q_uniform, min: 8, max: 256, q: 8}", "method: random\nrun_cap: 5")
    assert found.trials(None, 0) == found.trials(9, 0)[:5] != found.trials(None, 1)
    assert all(type(trial["batch_size"]) is int and trial["batch_size"] % 8 == 0 for trial in found.trials(None, 0))


BOMB = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '0'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("parameters", "head", "message"),
    [
        ("seed: {values: [1]}", "method: bayes", "need a metric"),
        ("seed: {values: [1]}", "method: random", "Set run_cap"),
        ("seed: {values: [1]}", "method: grid\nmetrik: {}", "Did you mean metric"),
        ("seed: {valuse: [1]}", "method: grid", "Did you mean value or values"),
        ("seed: [1, 2]", "method: grid", "must have `value`"),
        ("seed: {min: 1}", "method: grid", "needs 'max'"),
        ("seed: {min: 0, max: 1, distribution: log_uniform_values}", "method: random", "above 0"),
        ("ema_decay: {min: 0.1, max: 0.9}", "method: grid", "needs a list of values"),
        ("seed: {min: 0, max: 1000000000}", "method: grid", "the limit is 10,000"),
        (
            "seed: {values: [1]}\n  seed: {values: [2]}",
            "method: grid",
            "line 5, is not valid YAML: seed is given twice",
        ),
        ("seed: {values: [1}", "method: grid", "line 4"),
        ("seed: {values: *a11}", BOMB, "the limit for a sweep file"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(parameters, head, message):
    with pytest.raises(registry.ConfigError, match=re.escape(message)):
        sweep(parameters, head).trials(None, 0)


@pytest.mark.parametrize(
    ("given", "doubt"),
    [
        ({"distribution": "q_log_uniform", "min": 8, "max": 16}, "draws from 2981 to 8.886e+06"),
        ({"distribution": "inv_log_uniform", "min": 0.01, "max": 0.1}, "write inv_log_uniform_values"),
        ({"distribution": "log_uniform", "min": -9, "max": -4}, ""),
        ({"distribution": "log_uniform_values", "min": 1e-5, "max": 1e-3}, ""),
    ],
)
def test_limits_that_look_like_values_and_are_exponents_are_doubted(given, doubt):
    found = read_distribution("x", given).doubt
    assert doubt in found if doubt else found is None
