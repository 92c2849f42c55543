"""The norms' backward kernel beside autograd. Without a GPU, run `tests/with-triton pytest -m kernel`."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import needs_triton
from tests.trainers.learners import IMITATION, tiny_pi05
from trainers.backends.on_torch import norms
from trainers.backends.on_torch.device import torch_device

pytestmark = [pytest.mark.slow, pytest.mark.kernel, needs_triton]


@pytest.mark.parametrize(("has_bias", "width", "readers"), [(True, 1152, 3), (True, 48, 1), (False, 2048, 2)])
def test_the_kernel_has_autograds_gradients(monkeypatch, has_bias, width, readers):
    monkeypatch.setattr(norms, "_BLOCKS", 4)
    torch.manual_seed(0)
    with torch_device():
        x, scale, bias = (own.requires_grad_() for own in (3 * torch.randn(2, 7, width) + 1, *torch.randn(2, width)))
        errors, inputs = list(torch.randn(1 + readers, 2, width, 7).mT), (x, scale, bias)[: 2 + has_bias]
    y = F.layer_norm(x, [width], scale, bias, 0.01) if has_bias else F.rms_norm(x, [width], scale, 0.01)
    kernel, plain = (
        (*results, *torch.autograd.grad(results, inputs, errors))
        for results in (norms.forked(x, scale, bias if has_bias else None, 0.01, readers), (x, *[y] * readers))
    )
    torch.testing.assert_close(kernel, plain, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_model_has_the_same_gradient_through_the_kernel(monkeypatch, recompute):
    def gradient():
        learner, batch = tiny_pi05("float32", recompute=recompute)
        learner.accumulate(IMITATION, batch, 1)
        return learner._state["gradient"]

    plain, calls = gradient(), []
    monkeypatch.setattr(norms, "_BLOCKS", 4)
    monkeypatch.setattr(norms, "has_kernel", lambda x: not calls.append(x))
    torch.testing.assert_close(gradient(), plain, atol=1e-6, rtol=1e-4)
    assert len(calls) >= 7
