"""Every backend's learner does the same sums on a plain module, as NumPy works them out."""

import math
from typing import get_args

import numpy as np
import pytest

from registry import AdamW
from registry.schema.models.interface import BackendName
from trainers.backends import interface as backends
from trainers.backends.interface import Blueprint, Objective, RunOptions
from trainers.core.leaves import Leaf

WEIGHT = Leaf(name="weight", slice_shape=(2,))
PASSES = Leaf(name="passes", slice_shape=(), trained=False, buffer=True, dtype="int32")
START = {"weight": np.float32([1, -2]), "passes": np.array(0, np.int32)}
ROWS = np.float32([[1, 0], [2, 1], [0, 3], [1, 1]])
GRADIENT = 2 * (ROWS @ START["weight"]) @ ROWS / len(ROWS)

pytestmark = pytest.mark.parametrize("backend", get_args(BackendName))


def on_torch(blueprint):
    import torch

    class Line(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.passes = torch.nn.Parameter(torch.zeros(2)), torch.nn.Buffer(torch.tensor(0).int())

        def forward(self, rows):
            self.passes += 1
            return rows @ self.weight

    return Line()


def on_jax(blueprint, rngs):
    from flax import nnx
    from jax import numpy as jnp

    class Line(nnx.Module):
        def __init__(self):
            self.weight, self.passes = nnx.Param(jnp.zeros(2)), nnx.BatchStat(jnp.int32(0))

        def forward(self, rows):
            self.passes[...] += 1
            return rows @ self.weight[...]

    return Line()


SQUARES = Objective(lambda module, batch, settings: (module.forward(batch) ** 2, {"first": batch[:, 0]}))


@pytest.fixture
def learner(backend):
    builder, options = globals()[f"on_{backend}"], RunOptions(backend=backend)
    blueprint = Blueprint(
        leaves=(WEIGHT, PASSES), builder=builder, architecture=None, dtype="float32", options=options, plain=True
    )
    return backends.load(backend).learner(blueprint, AdamW(), 0.75, {"params": lambda leaf: [START[leaf.name]]}, 0)


def fetched(learner, group, leaf=WEIGHT):
    return learner.fetch(group, leaf, None)()


def test_micro_batches_add_up_to_one_clipped_step_of_adam(learner):
    first, _ = (learner.accumulate(SQUARES, half, 0.5) for half in np.split(ROWS, 2))
    assert (first.losses.tolist(), first.sums["first"].tolist()) == ([1, 0], [1, 2])
    np.testing.assert_allclose(fetched(learner, "gradient"), GRADIENT, rtol=1e-6)
    norm, step = np.linalg.norm(GRADIENT), -0.1 * np.sign(GRADIENT)
    assert learner.descend(0.1, max_norm=1.0) == pytest.approx(norm)
    np.testing.assert_allclose(fetched(learner, "adam_mu"), 0.1 * GRADIENT / norm, rtol=1e-5)
    np.testing.assert_allclose(fetched(learner, "params"), START["weight"] + step, rtol=1e-5)
    np.testing.assert_allclose(learner.served.call("forward", ROWS), ROWS @ (START["weight"] + step / 4), rtol=1e-5)
    assert (learner.norm("gradient", [WEIGHT]), fetched(learner, "params", PASSES)) == (0, 2)


@pytest.mark.parametrize("is_finite", [True, False])
def test_a_discarded_or_not_finite_step_changes_nothing(learner, is_finite):
    learner.accumulate(SQUARES, ROWS if is_finite else ROWS * np.float32(math.nan), 1.0)
    learner.discard() if is_finite else learner.descend(0.1, 1.0)
    for group in ("params", "ema"):
        np.testing.assert_array_equal(fetched(learner, group), START["weight"])
    assert fetched(learner, "params", PASSES) == 0
    assert [learner.norm(group, [WEIGHT]) for group in ("gradient", "adam_mu", "adam_nu")] == [0, 0, 0]
