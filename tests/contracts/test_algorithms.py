"""Every kind of algorithm reports finite metrics, and resumes to the bit with all its learners and its progress."""

import json

import numpy as np
import pytest

import registry
import trainers
from tests.contracts.kinds import ALGORITHMS, tiny_with
from tests.helpers import column, outcome
from trainers.algorithms.interface import algorithm_of


def manifest(run):
    return json.loads((run.checkpoint / "manifest.json").read_text())


def straight_and_resumed(config, stop, steps):
    def run(*flags):
        return trainers.train(registry.override(config, ["--eval-interval=1", *flags]))

    run("--exp-name=resumed", f"--num-train-steps={stop}")
    return run(f"--num-train-steps={steps}"), run("--exp-name=resumed", f"--num-train-steps={steps}", "--resume")


@pytest.mark.slow
@pytest.mark.parametrize("tag", ALGORITHMS)
def test_it_trains_and_resumes_to_the_bit(tag):
    config = tiny_with("algorithm", tag)
    warmup = getattr(config.algorithm, "critic_warmup_steps", 0)  # in which the model has no loss
    straight, resumed = straight_and_resumed(config, warmup + 1, warmup + 2)
    assert outcome(resumed) == outcome(straight)
    assert manifest(resumed).get("progress") == manifest(straight).get("progress")
    assert np.isfinite(column(straight, "loss")).sum() == 2
    assert not list(algorithm_of(config).misfits(config, 1))
    json.dumps(algorithm_of(config).describe(config))


def test_a_second_learner_and_the_progress_are_saved_and_resumed():
    straight, resumed = straight_and_resumed(tiny_with("algorithm", "my_lab.rehearsal", "--no-keep-best"), 8, 12)
    assert outcome(resumed) == outcome(straight)
    assert 6 <= manifest(resumed)["progress"]["position"] < 12
    assert "learners/critic/adam_mu/weight" in json.dumps(manifest(resumed)["arrays"])
    assert column(straight, "critic_loss")[-1] < column(straight, "critic_loss")[0] / 1.5
