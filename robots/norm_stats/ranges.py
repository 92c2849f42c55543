"""Finds ranges that would spoil normalisation: those that are all but empty, and those that miss the data."""

import numpy as np

from robots.norm_stats.files import Stats
from robots.norm_stats.summary import Measured

_FLAT = 1e-4
_LEAST_HALF_RANGE = 0.1
_FAR = 3.0  # in half-ranges from the centre: the statistics' own q01 and q99 are at 1
_VAST = 2000.0  # computed statistics are widened before any value gets so far
_SLIVER = 0.025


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


def is_disordered(stats: Stats) -> np.ndarray:
    """For each dimension, whether no data could give its statistics. Normalising by them would flip its sign."""
    return (stats.std < 0) | (stats.q01 is not None and stats.q99 is not None and stats.q01 > stats.q99)


def has_collapsed(stats: Stats) -> np.ndarray:
    """For each dimension, whether its quantiles are as good as equal although its deviation shows that it moves."""
    assert stats.q01 is not None
    assert stats.q99 is not None
    return (stats.q99 - stats.q01 < _FLAT) & (stats.std > 10 * _FLAT)


def is_far_outside(measured: Measured, stats: Stats, *, quantiles: bool) -> np.ndarray:
    """For each measured dimension, whether its bulk is far outside the range of `stats`, or any value vastly so."""
    centre, half = _range(stats, len(measured.mean), quantiles)
    bulk = np.maximum(centre - measured.q01, measured.q99 - centre)
    extreme = np.maximum(centre - measured.minimum, measured.maximum - centre)
    return (bulk > _FAR * half) | (extreme > _VAST * half)


def strays(values: np.ndarray, stats: Stats) -> np.ndarray:
    """For each of the values, whether it is far outside both ranges that the statistics give."""
    ranges = (_range(stats, len(values), quantiles) for quantiles in (True, False))
    return np.logical_and(*(np.abs(values[: len(centre)] - centre) > _FAR * half for centre, half in ranges))


def is_lost_inside(measured: Measured, stats: Stats, *, quantiles: bool) -> bool:
    """Whether all that moves fills only a sliver of the range that `stats` expect, as radians do of degrees."""
    shares = (measured.q99 - measured.q01) / (2 * _range(stats, len(measured.mean), quantiles)[1])
    return bool(len(moving := shares[~is_flat(measured)]) and np.median(moving) < _SLIVER)


def _range(stats: Stats, width: int, quantiles: bool) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half the width of the range in which the normalisation expects 98% of the values."""
    low, high = stats.mean - 2.33 * stats.std, stats.mean + 2.33 * stats.std
    if quantiles and stats.q01 is not None and stats.q99 is not None:
        low, high = stats.q01, stats.q99
    return ((low + high) / 2)[:width], ((high - low + 1e-6) / 2)[:width]
