"""Every random draw is a function of the seed, of what it is for, and of where it falls in the run."""

import hashlib

import numpy as np


def generator(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The random generator for a purpose and a position: an independent stream, the same on every machine."""
    digest = hashlib.blake2b(repr((int(seed), purpose, *map(int, position))).encode(), digest_size=16).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))
