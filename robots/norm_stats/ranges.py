"""Finds ranges that would spoil normalisation: those that are all but empty, and those that miss the data."""

import numpy as np

from robots.norm_stats.files import Stats
from robots.norm_stats.summary import Measured

_FLAT = 1e-4
_LEAST_HALF_RANGE = 0.1
_FAR = 3.0  # in half-ranges from the centre: the statistics' own q01 and q99 are at 1


def is_flat(measured: Measured) -> np.ndarray:
    """For each dimension, whether 98% of its values are as good as equal, in themselves or beside its few others."""
    spread = measured.q99 - measured.q01
    return spread < np.maximum(_FLAT, 1e-3 * (measured.maximum - measured.minimum))


def widened(measured: Measured) -> Stats:
    """Give flat dimensions a range that covers all their values, or normalising multiplies them by up to 10^6."""
    flat, centre = is_flat(measured), (measured.q01 + measured.q99) / 2
    half = np.maximum(np.maximum(measured.maximum - centre, centre - measured.minimum), _LEAST_HALF_RANGE)
    return Stats(
        mean=measured.mean,
        std=np.where(flat & (measured.std < _FLAT), half, measured.std),
        q01=np.where(flat, centre - half, measured.q01),
        q99=np.where(flat, centre + half, measured.q99),
    )


def is_far_outside(measured: Measured, stats: Stats) -> np.ndarray:
    """For each measured dimension, whether its q01 or q99 lies far outside the range that `stats` expect."""
    low = stats.mean - 2.33 * stats.std if stats.q01 is None else stats.q01
    high = stats.mean + 2.33 * stats.std if stats.q99 is None else stats.q99
    centre, half = (array[: len(measured.mean)] for array in ((low + high) / 2, (high - low + 1e-6) / 2))
    return np.maximum(centre - measured.q01, measured.q99 - centre) > _FAR * half
