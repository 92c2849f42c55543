"""The norms' own backward pass beside JAX's derivative of Flax's norms."""

import jax
import numpy as np
import pytest
from flax import linen

from trainers.backends.on_jax.norms import layer_norm, rms_norm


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
