"""Reading the reference vectors."""

import json
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parent / "reference" / "pi0"


def read_json(name):
    return json.loads((REFERENCE / name).read_text())


def read_arrays(name):
    """An npz file as nested dictionaries."""
    tree = {}
    with np.load(REFERENCE / name) as arrays:
        for key in arrays:
            *parents, leaf = key.split("/")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = arrays[key]
    return tree


def case(name):
    """One of GRPO's."""
    with np.load(REFERENCE.parent / "grpo/vectors.npz") as arrays:
        return {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{name}/")}


def assert_matches(ours, theirs):
    np.testing.assert_allclose(ours.detach() if hasattr(ours, "detach") else ours, theirs, rtol=1e-4, atol=1e-5)
