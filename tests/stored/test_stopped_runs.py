"""Runs that release 0.1.0 stopped halfway open, and go on to the numbers that the release gave."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import registry
import trainers
from tests.golden.records import assert_matches, one_thread
from tests.helpers import request_for
from trainers.cli import main

HERE = Path(__file__).parent
ON_JAX = pytest.param("pi05_jax", marks=pytest.mark.slow)


def unpack(name):
    with tarfile.open(HERE / "stopped_runs.tar.xz") as archive:
        archive.extractall(members=(member for member in archive if Path(member.name).parts[0] == name), filter="data")
    return trainers.Run(name)


@pytest.mark.parametrize("name", [ON_JAX, "pi05_torch", "pi0_fast", "grpo", "robot_grpo"])
def test_a_stopped_run_resumes_with_the_numbers_of_its_release(name):
    run = unpack(name)
    assert (run.state, run.steps) == ("stopped", [3])
    assert main(["verify", str(run.checkpoint)]) == 0
    [launch] = json.loads((run.path / "provenance.json").read_text())["launches"]
    assert registry.fingerprint(run.config) == launch["fingerprint"]

    with one_thread():
        assert main(["train", name, f"--run-dir={name}", "--resume"]) == 0
    assert_matches(run, HERE / "finished" / f"{name}.json")
    assert main(["verify", name]) == 0


@pytest.mark.parametrize(("name", "horizon"), [("pi05_jax", 4), ("pi05_torch", 4), ("robot_grpo", 10)])
def test_a_stopped_run_serves_actions(name, horizon):
    policy = trainers.load_policy(unpack(name), "torch")
    actions = policy.infer(request_for(policy.robot))["actions"]
    assert actions.shape == (horizon, 7)
    assert np.ptp(actions) > 0


@pytest.mark.slow
def test_a_stopped_pi0_fast_run_writes_tokens():
    """After three steps its tokens are no valid chunk of actions yet."""
    policy = trainers.load_policy(unpack("pi0_fast"), "torch")
    [output] = policy.outputs([request_for(policy.robot)])
    assert output["tokens"].any()
