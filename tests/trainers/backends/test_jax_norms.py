"""The norms' own backward pass beside JAX's derivative of the plain ones."""

import jax
import numpy as np
import pytest
from flax import linen

import registry
from tests.trainers.learners import IMITATION, pi0_blueprint
from tests.vectors import REFERENCE, read_arrays
from trainers.backends import on_jax
from trainers.backends.on_jax import norms
from trainers.backends.on_jax.norms import layer_norm, rms_norm
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import BatchShape
from trainers.core.leaves import fresh_weights
from trainers.models.pi0.inputs import flow_batch
from trainers.models.pi0.sizes import architecture_of


@pytest.mark.parametrize("shape", [(3, 24), (3, 5, 24), (2, 3, 5, 24)])
@pytest.mark.parametrize(
    ("norm", "twin", "names"), [(rms_norm, linen.RMSNorm, ["scale"]), (layer_norm, linen.LayerNorm, ["scale", "bias"])]
)
def test_a_norm_has_the_result_and_the_gradients_of_flax(norm, twin, names, shape):
    rng = np.random.default_rng(0)
    x, error = 1 + 2 * rng.standard_normal((2, *shape), np.float32)
    weights = {name: rng.standard_normal(24, np.float32) for name in names}
    own, pull_back = jax.vjp(lambda x, weights: norm(x, **weights, epsilon=0.1), x, weights)
    wanted, derivative = jax.vjp(lambda x, weights: twin(epsilon=0.1).apply({"params": weights}, x), x, weights)
    for got, exact in zip(*map(jax.tree.leaves, ((own, pull_back(error)), (wanted, derivative(error)))), strict=True):
        np.testing.assert_allclose(got, exact, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_a_model_has_the_same_gradient_with_either_norms(monkeypatch):
    architecture, given = architecture_of(Checkpoint(REFERENCE / "pi05"))[0], read_arrays("pi05/vectors.npz")["in"]
    batch = flow_batch(given, given["noise"], given["time"], BatchShape.covering(given, 5), architecture)
    blueprint, weights = pi0_blueprint(architecture, "jax", "float32"), fresh_weights(0, noise_for_zeros=True)

    def gradient(*, wanted):
        monkeypatch.setattr(norms, "are_wanted", lambda: wanted)
        learner = on_jax.learner(blueprint, registry.AdamW(), None, {"params": weights}, 0)
        jax.clear_caches()
        learner.accumulate(IMITATION, batch, 1)
        jax.clear_caches()
        slices = (learner.fetch("gradient", leaf, layer)() for leaf in blueprint.leaves for layer in leaf.layers)
        return np.concatenate([own.ravel() for own in slices])

    own, plain = gradient(wanted=True), gradient(wanted=False)
    assert 0 < np.linalg.norm(own - plain) < 1e-5 * np.linalg.norm(plain)
