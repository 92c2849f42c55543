"""The action expert's kernels beside its plain layers. Without a GPU, run `tests/with-triton pytest -m kernel`."""

from unittest import mock

import attrs
import numpy as np
import pytest
import torch

from registry.schema.models.sizes import GEMMA_SIZES
from tests.helpers import needs_hopper, needs_triton, outline, tiny
from tests.trainers.learners import pi0_blueprint
from trainers.backends.on_torch.network import frozen_network, load_network, load_tensors
from trainers.core.batch import BatchShape, map_arrays
from trainers.core.guidance import Guidance
from trainers.core.leaves import fresh_weights
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.model import Model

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
    """Actions from two layers of the expert, for prompts of which one leaves a whole range of keys empty."""
    usual, expert = outline(tiny(entry)).architecture, attrs.evolve(GEMMA_SIZES["gemma_300m"], depth=2)
    if not torch.cuda.is_available():
        expert = attrs.evolve(expert, width=128, mlp_dim=512, num_heads=8, head_dim=64)
    architecture = attrs.evolve(usual, expert=expert, language=attrs.evolve(expert, width=32, mlp_dim=32))
    blueprint, weights = (
        pi0_blueprint(architecture, "torch", dtype, served=served),
        fresh_weights(0, noise_for_zeros=True),
    )
    if served:
        network = load_network(blueprint, weights)
    else:  # as a learner has them
        network = frozen_network(blueprint, load_tensors(blueprint, blueprint.leaves, weights))
    network._runner.module.expert.is_fused = fused

    rng = np.random.default_rng(0)
    noise, given = rng.standard_normal((2, 2, horizon, architecture.action_dim))
    batch = {
        "image": {},
        "tokenized_prompt": rng.integers(0, architecture.vocab_size, (2, 72)),
        "tokenized_prompt_mask": (np.arange(72) < [[70], [3]]),
        "state": given[:, 0],
    }
    batch["guide"] = {"actions": given, "delay": np.array([2, 0]), "remaining": np.array([horizon, 3])}
    model = Model(network, architecture, horizon)
    shape, guidance = BatchShape((), 72, horizon), Guidance() if method == "guided" else None
    if method == "draws":  # of one sample
        first = map_arrays(lambda array: array[:1], batch | {"actions": given})
        return network.call("loss", flow_batch(first, noise[None], np.array([[0.2, 0.9]]), shape, architecture))
    return model.sample_actions(batch, noise=noise, num_steps=1, shape=shape, guidance=guidance)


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
