"""Moments and exact quantiles of streams that are too long to hold."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from robots.norm_stats.files import Stats

_TAIL = 0.01


@attrs.frozen(eq=False, kw_only=True)
class Measured(Stats):
    """Statistics as they were found in data, with its extremes."""

    q01: np.ndarray
    q99: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray


class Summary:
    """Summarises a stream of `total` rows, which together carry `weight` of the probability.

    q01 and q99 depend only on the outer hundredth at each end, so that is all that is kept.
    """

    def __init__(self, total: int, weight: float = 1.0) -> None:
        self.weight = weight
        self.count = 0
        self.mean = self.squares = np.zeros(())
        self.tails: list[tuple[_Smallest, _Smallest]] = []
        self._keep = math.ceil(min(1, _TAIL / weight) * total) + 2

    def add(self, rows: np.ndarray) -> None:
        columns = np.ascontiguousarray(rows.T, np.float64)
        mean = columns.mean(axis=1)
        shift, share = mean - self.mean, len(rows) / (self.count + len(rows))
        self.squares = self.squares + np.square(columns - mean[:, None]).sum(axis=1) + shift**2 * self.count * share
        self.mean = self.mean + shift * share
        self.count += len(rows)

        self.tails = self.tails or [(_Smallest(self._keep), _Smallest(self._keep)) for _ in columns]
        for column, (low, high) in zip(columns, self.tails, strict=True):
            low.add(column)
            high.add(-column)

    def result(self) -> Measured:
        return pooled([self])


def pooled(parts: Sequence[Summary]) -> Measured:
    """Mean, population deviation and linearly interpolated quantiles of streams whose weights add up to 1."""
    mean = np.sum([part.weight * part.mean for part in parts], axis=0)
    variance = np.sum([part.weight * (part.squares / part.count + (part.mean - mean) ** 2) for part in parts], axis=0)

    def extreme_and_quantile(dimension: int, end: int) -> tuple[float, float]:
        kept = [part.tails[dimension][end].values() for part in parts]
        # In units of the first stream's values, so that a single stream's positions are exact whole numbers.
        masses = [part.weight / part.count / (parts[0].weight / parts[0].count) for part in parts]
        total = sum(mass * part.count for mass, part in zip(masses, parts, strict=True))
        order = np.argsort(values := np.concatenate(kept))
        mass = np.repeat(masses, [len(own) for own in kept])[order]
        before = np.cumsum(mass) - mass
        return values[order[0]], np.interp(_TAIL * (total - min(masses)), before, values[order])

    low, high = (np.array([extreme_and_quantile(index, end) for index in range(len(mean))]).T for end in (0, 1))
    return Measured(mean=mean, std=np.sqrt(variance), minimum=low[0], q01=low[1], q99=0 - high[1], maximum=0 - high[0])


class _Smallest:
    """Keeps at least the `keep` smallest values of a stream."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._parts: list[np.ndarray] = []
        self._held = 0
        self._bound = math.inf

    def add(self, values: np.ndarray) -> None:
        self._parts.append(values[values < self._bound])
        self._held += len(self._parts[-1])
        if self._held >= 1.5 * self._keep:
            kept = np.partition(self.values(), self._keep - 1)[: self._keep].copy()
            self._parts, self._held, self._bound = [kept], self._keep, kept[-1]

    def values(self) -> np.ndarray:
        return np.concatenate(self._parts)
