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
