"""A layer's gradient is exchanged while the backward pass goes on, and never before it is whole."""

import types

import pytest
import torch

from tests.helpers import needs_gpu
from tests.trainers.learners import tiny_pi05
from trainers.backends import interface as backends
from trainers.backends.on_torch import overlap


def once(module, batch, _):
    return module.loss(batch).mean(1), {}


def twice(module, batch, _):
    module.loss(batch)  # no backward pass comes here
    return module.loss(batch).mean(1) * module.loss(batch).mean(1), {}


def penalised(module, batch, _):
    penalty = sum(own.square().sum() for own in module.expert.layers.parameters() if own.dtype == torch.float32)
    return module.loss(batch).mean(1) + penalty, {}


@pytest.mark.parametrize("objective", [once, twice, penalised])
@pytest.mark.parametrize(("dtype", "recompute"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_a_gradient_is_whole_at_the_marks_that_its_exchange_waits_for(monkeypatch, objective, dtype, recompute):
    learner, batch = tiny_pi05(dtype, recompute=recompute)
    sums, moments, waited, early = learner._state["gradient"], [], [], set()

    class Mark:
        def record(self):
            self.moment = len(moments)
            moments.append({key: own.clone() for key, own in sums.items()})

        def wait(self):
            waited.append(self.moment)

    def exchange(key):
        assert torch.equal(moments[max(waited)][key], sums[key]), key
        early.update([key] * (max(waited) < len(moments) - 1 and bool(sums[key].any())))

    monkeypatch.setattr(overlap, "new_mark", Mark)
    marked = overlap.Overlap(learner._runner, learner._holding._parameters)
    for _ in range(2):
        learner.accumulate(backends.Objective(objective), batch, 0.5)
    marked.when_summed(sums, exchange)
    assert {layer for _, layer in early} >= {0, 1}


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recorded_pass_is_still_running_when_whole_gradients_are_exchanged(dtype):
    learner, batch = tiny_pi05(dtype)
    sums = learner._state["gradient"]
    marked, found = overlap.Overlap(learner._runner, learner._holding._parameters), {}

    def slow_down(_stage, _args, result):
        result.register_hook(lambda _: torch.cuda._sleep(10**8))

    def exchange(key):
        found[key] = types.SimpleNamespace(copy=sums[key].clone(), at=torch.cuda.Event(enable_timing=True))
        found[key].at.record()

    for block in learner._runner.module.vision.blocks:
        block.register_forward_hook(slow_down)
    learner._may_record = True
    for _ in range(3):
        for _ in range(2):
            learner.accumulate(backends.Objective(once, replayable=True), batch, 0.5)
        (end := torch.cuda.Event(enable_timing=True)).record()
        marked.when_summed(sums, exchange)
        assert all(torch.equal(found[key].copy, own) for key, own in sums.items())
    assert all(own.has_recorded for own in learner._passes.values())
    layers = [key for key in sums if "/llm/layers/mlp" in key[0]]
    assert min(found[key].at.elapsed_time(end) for key in layers) > 10
