"""The noisy flow step against the outputs of RLinf's own functions."""

import numpy as np
import pytest
import torch

from tests.vectors import assert_matches, case
from trainers.models.pi0 import flow
from trainers.models.pi0.on_torch.pi0 import step_log_probs


@pytest.mark.parametrize(("count", "level"), [(1, 0.5), (3, 0.5), (4, 0.5), (5, 0.3), (10, 0.7)])
def test_flow_steps(count, level):
    given = case(f"flow_n{count}")
    x, v, noisy = given["x"], given["v"], np.arange(count)
    keep, push, deviation = flow.noisy_coefficients(count, level)[:, :, None, None]
    assert_matches(deviation.ravel(), given["rlinf.std"])

    # Sample k explores at step k, with the noise that leads to the given point.
    noise = (given["x_next"] - given["rlinf.mean"]) / deviation
    steps = flow.steps_with(noisy, noise, count, level)
    following = steps.keep * x - steps.push * v + steps.kick
    assert_matches((steps.keep * x - steps.push * v)[noisy, noisy], given["rlinf.mean"])
    assert_matches(following[noisy, noisy], given["x_next"])
    for step in noisy:
        assert_matches(following[step, noisy != step], given["rlinf.ode_mean"][noisy != step])
    assert_matches(flow.log_density(noise, np.log(deviation)), given["rlinf.logp"])

    velocity, kept = (
        torch.tensor(v, requires_grad=True),
        map(torch.tensor, (given["x_next"] - keep * x, push, deviation)),
    )
    log_probs = step_log_probs(flow.NoisyStep(None, None, None, *kept), velocity)
    log_probs.sum().backward()
    assert_matches(log_probs, given["rlinf.logp"])
    assert_matches(velocity.grad, given["rlinf.grad_v"])
