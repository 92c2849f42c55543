"""The expert's Triton kernels beside its plain layers. Without a GPU, run `tests/with-triton pytest -m kernel`."""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.helpers import needs_hopper, needs_triton
from tests.trainers.learners import pi0_blueprint
from tests.trainers.models.pi0.experts import actions_of, with_expert
from trainers.backends.on_torch.network import frozen_network, load_network, load_tensors
from trainers.core.leaves import fresh_weights

pytestmark = [pytest.mark.slow, pytest.mark.kernel]

CASES = pytest.mark.parametrize(
    ("entry", "horizon", "method", "served"),
    [
        ("pi05_libero", 5, "guided", True),
        ("pi05_libero", 9, "continued", False),
        ("pi05_libero", 3, "draws", False),
        ("pi0_libero", 65, "guided", False),
    ],
)


def sampled(entry, horizon, method, served, dtype, *, fused):
    small = {} if torch.cuda.is_available() else {"width": 128, "mlp_dim": 512, "head_dim": 64}
    architecture, weights = with_expert(entry, **small), fresh_weights(0, noise_for_zeros=True)
    blueprint = pi0_blueprint(architecture, "torch", dtype, served=served)
    if served:
        network = load_network(blueprint, weights)
    else:  # as a learner has them
        network = frozen_network(blueprint, load_tensors(blueprint, blueprint.leaves, weights))
    network._runner.module.expert.is_fused = fused
    return actions_of(network, architecture, horizon, method)


@CASES
@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tiles are too large for a card in float32")
def test_the_kernels_compute_what_the_layers_do(entry, horizon, method, served, monkeypatch):
    from trainers.models.pi0.on_torch.fused import expert

    monkeypatch.setattr(expert, "transform", transform := mock.Mock(wraps=expert.transform))
    fused, plain = (sampled(entry, horizon, method, served, "float32", fused=fused) for fused in (True, False))
    np.testing.assert_allclose(fused, plain, atol=2e-5)
    transform.assert_called_once()


@CASES
@needs_hopper
def test_in_bfloat16_the_kernels_are_as_near_to_float32_as_the_layers(entry, horizon, method, served):
    exact = sampled(entry, horizon, method, served, "float32", fused=False)
    fused, again, plain = (
        sampled(entry, horizon, method, served, "bfloat16", fused=way) for way in (True, True, False)
    )
    assert 0 < np.linalg.norm(fused - exact) < 1.1 * np.linalg.norm(plain - exact)
    np.testing.assert_array_equal(fused, again)
