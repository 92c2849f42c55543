"""A layer's gradient is exchanged while the backward pass goes on, and never before it is whole."""

import types

import attrs
import pytest
import torch

import registry
from registry.schema.models.sizes import GEMMA_SIZES, VISION_SIZES
from tests.helpers import needs_gpu
from tests.trainers.learners import pi0_blueprint
from tests.vectors import REFERENCE, read_arrays
from trainers.backends import interface as backends
from trainers.backends.on_torch import overlap
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape
from trainers.core.leaves import fresh_weights
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.sizes import architecture_of


def once(module, batch, _):
    return module.loss(batch).mean(1), {}


def twice(module, batch, _):
    module.loss(batch)  # no backward pass comes here
    return module.loss(batch).mean(1) * module.loss(batch).mean(1), {}


def penalised(module, batch, _):
    penalty = sum(own.square().sum() for own in module.expert.layers.parameters() if own.dtype == torch.float32)
    return module.loss(batch).mean(1) + penalty, {}


def followed(dtype, **options):
    """A learner whose passes leave marks, its gradient sums and a batch."""
    architecture, given = architecture_of(Checkpoint(REFERENCE / "pi05"))[0], read_arrays("pi05/vectors.npz")["in"]
    sizes = {"vision": VISION_SIZES["tiny"], "language": GEMMA_SIZES["tiny"], "expert": GEMMA_SIZES["tiny"]}
    blueprint = pi0_blueprint(attrs.evolve(architecture, **sizes), "torch", dtype, **options)
    weights = {"params": fresh_weights(0, noise_for_zeros=True)}
    learner = backends.load("torch").learner(blueprint, registry.AdamW(), None, weights, 0)
    batch = flow_batch(given, given["noise"], given["time"], BatchShape.covering(given, 5), blueprint.architecture)
    return learner, learner._state["gradient"], batch


@pytest.mark.parametrize("objective", [once, twice, penalised])
@pytest.mark.parametrize(("dtype", "recompute"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_a_gradient_is_whole_at_the_marks_that_its_exchange_waits_for(monkeypatch, objective, dtype, recompute):
    learner, sums, batch = followed(dtype, recompute=recompute)
    moments, waited, early = [], [], set()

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
    learner, sums, batch = followed(dtype)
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
