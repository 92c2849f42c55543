"""Pillow's bilinear filter in plain arrays, for a robot's client and for a GPU. It works in integers, to the bit."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

BITS = 22  # of a share


@functools.lru_cache(64)
def taps(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The old lines that make up each new one, and their shares: [taps, new] and [taps, new, 1, 1]."""
    centres, reach = (np.arange(new) + 0.5) * (old / new), max(1, old / new)
    sources = (centres - reach + 0.5).astype(int).clip(0) + np.arange(int(2 * reach) + 1)[:, None]
    weights = (1 - abs((sources - centres + 0.5) * (1 / reach))).clip(0) * (sources < old)
    shares = (weights / weights.sum(axis=0) * 2**BITS + 0.5).astype(np.int32)
    return sources.clip(max=old - 1), shares[..., None, None]


def _blended(lines: Any, count: int) -> Any:
    lines = lines.copy()  # so that each line is contiguous
    terms = (lines[sources] * shares for sources, shares in zip(*taps(len(lines), count), strict=True))
    return (sum(terms, 2 ** (BITS - 1)) >> BITS).astype(np.uint8)


def resampled(picture: Any, rows: int, columns: int, blended: Callable[[Any, int], Any] = _blended) -> Any:
    """A uint8 picture [height, width, 3] at that size. `blended` does the first axis, by default in NumPy or JAX."""
    # Pillow 13 takes the rows first where they shrink much more. Each pass rounds, so the order shows.
    rows_first = picture.shape[0] - rows > max(0, 2 * (picture.shape[1] - columns))
    for axis in (0, 1) if rows_first else (1, 0):
        picture = blended(picture.swapaxes(0, axis), (rows, columns)[axis]).swapaxes(0, axis)
    return picture
