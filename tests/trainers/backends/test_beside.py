"""The expert runs beside the language model, and the gradient is the same whichever of them is held up."""

import pytest
import torch

from tests.helpers import needs_gpu
from tests.trainers.learners import tiny_pi05
from trainers.backends import interface as backends
from trainers.backends.on_torch.beside import beside
from trainers.backends.on_torch.device import torch_device


def test_items_are_made_as_they_are_taken_and_the_streams_meet_after_the_backward_pass(monkeypatch):
    weight, events = torch.ones((), device=torch_device(), requires_grad=True), []

    def noted(name, x):
        events.append(name)
        (y := x * weight).register_hook(lambda _: events.append(f"back through {name}"))
        return y

    def consumer(items):
        return sum(noted("consumer", own) for (own,) in items)

    before = noted("before", 2)
    result = beside(consumer, ((noted("item", before),) for _ in range(2)))
    assert events == ["before", "item", "consumer", "item", "consumer"]
    events.clear()
    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda *_: events.append("wait"))
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: events.append("wait"))
    result.backward()
    assert events == [*["back through consumer", "back through item"] * 2, "wait", "back through before"]
    assert (result.item(), weight.grad.item()) == (4, 12)


def alone(module, batch, _):
    return module.loss(batch).mean(1), {}


def among_other_uses(module, batch, _):
    def velocity():
        context, timing = module.context(batch.observation), module.timing(batch.time_embedding)
        return module.velocity(batch.observation, context, batch.noisy_actions, timing).square().mean(-1)

    before, loss, after = velocity(), module.loss(batch), velocity()
    return (before + loss + after).mean(1), {}


@needs_gpu
@pytest.mark.parametrize("objective", [alone, among_other_uses])
@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("late", ["language", "expert"])
def test_the_gradient_is_that_of_one_stream(objective, records, late):
    def hold_up(_stage, _args, result):
        torch.cuda._sleep(10**7)
        result[1][0].register_hook(lambda _: torch.cuda._sleep(10**7))

    def gradient(overlaps):
        learner, batch = tiny_pi05("bfloat16")
        learner._may_record, learner._runner.module.overlaps = records, overlaps
        for stage in getattr(learner._runner.module, late).layers:
            stage.register_forward_hook(hold_up)
        for _ in range(3):
            learner.accumulate(backends.Objective(objective, replayable=True), batch, 0.5)
        return {key: own.clone() for key, own in learner._state["gradient"].items()}

    torch.testing.assert_close(gradient(overlaps=True), gradient(overlaps=False))
