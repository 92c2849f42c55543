"""The expert's Pallas kernels beside its plain layers. Without a GPU they are interpreted, and lowered for one."""

from unittest import mock

import jax
import numpy as np
import pytest

from tests.trainers.learners import pi0_blueprint
from tests.trainers.models.pi0.experts import actions_of, with_expert
from tests.trainers.pallas import interpret, needs_hopper, on_a_cpu
from trainers.backends.on_jax import few_rows
from trainers.backends.on_jax.network import load_network
from trainers.core.leaves import fresh_weights
from trainers.models.pi0.on_jax import gemma
from trainers.models.pi0.on_jax.fused import expert

pytestmark = pytest.mark.slow

CASES = [
    ("pi05_libero", 5, "nudged", True),
    ("pi05_libero", 9, "continued", False),
    ("pi0_libero", 65, "nudged", True),
]
SMALL = {"width": 256, "mlp_dim": 256}


def sampled(entry, horizon, method, served, dtype, *, fused, **sizes):
    architecture = with_expert(entry, **sizes)
    blueprint = pi0_blueprint(architecture, "jax", dtype, served=served)
    jax.clear_caches()
    with mock.patch.multiple(gemma, FUSED_EXPERT=architecture.expert, has_hopper_kernels=lambda _: fused):
        loaded = load_network(blueprint, fresh_weights(0, noise_for_zeros=True))
        return actions_of(loaded, architecture, horizon, method)


@pytest.fixture
def transform_for(monkeypatch):
    monkeypatch.setattr(expert, "transform_for", spy := mock.Mock(wraps=expert.transform_for))
    yield spy
    jax.clear_caches()


@on_a_cpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_compute_what_the_layers_do(case, transform_for, monkeypatch):
    interpret(monkeypatch)
    monkeypatch.setattr(few_rows, "_STAGES", 1)
    monkeypatch.setattr(expert, "_SPLITS", 2)
    fused, plain = (sampled(*case, "float32", fused=fused, **SMALL) for fused in (True, False))
    np.testing.assert_allclose(fused, plain, atol=2e-5)
    transform_for.assert_called_once()


@on_a_cpu
def test_guidance_goes_back_through_the_plain_layers(transform_for):
    fused, plain = (sampled("pi05_libero", 5, "guided", True, "float32", fused=way, **SMALL) for way in (True, False))
    np.testing.assert_array_equal(fused, plain)
    transform_for.assert_not_called()


@on_a_cpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_this_jax_can_lower_the_kernels_for_a_card(case, transform_for, monkeypatch):
    def lowered(*arrays):
        texts.append(layer.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text())
        return arrays[:2]

    layer, texts = expert._layer, []
    with mock.patch.object(expert, "_layer", lowered):
        sampled(*case, "bfloat16", fused=True)
    assert [text.count("custom_call @mosaic_gpu") for text in texts] == [8, 8]


@needs_hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_bfloat16_the_kernels_are_as_near_to_float32_as_the_layers(case, transform_for):
    exact = sampled(*case, "float32", fused=False)
    fused, again, plain = (sampled(*case, "bfloat16", fused=way) for way in (True, True, False))
    assert 0 < np.linalg.norm(fused - exact) < 1.1 * np.linalg.norm(plain - exact)
    np.testing.assert_array_equal(fused, again)
    assert transform_for.call_count == 2
