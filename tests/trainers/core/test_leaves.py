"""The fresh weights of a leaf."""

import numpy as np
import pytest

from tests.helpers import outline, tiny
from trainers.core.leaves import assemble, fresh_weights


def test_fresh_weights_depend_on_the_seed_and_the_name_alone():
    def fresh(entry, seed):
        leaf = next(leaf for leaf in outline(tiny(entry)).leaves if leaf.name.endswith("mlp/linear"))
        return assemble(leaf, fresh_weights(seed)(leaf))

    np.testing.assert_array_equal(fresh("pi05_libero", 0), fresh("pi0_libero_low_mem_finetune", 0))
    assert not np.array_equal(fresh("pi05_libero", 0), fresh("pi05_libero", 1))
    assert not np.array_equal(*fresh("pi05_libero", 0))
    assert fresh("pi05_libero", 0).std() == pytest.approx(128**-0.5, rel=0.05)
