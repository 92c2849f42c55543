"""Student's 95% intervals of a mean, and of the difference between two groups of seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Interval(NamedTuple):
    """An estimate with its limits, which are None where there are too few values to tell."""

    mean: float
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def of_mean(values: Sequence[float]) -> Interval:
    if len(values) < 2:
        return Interval(values[0])
    return _around(statistics.fmean(values), _variance_of_mean(values), len(values) - 1)


def of_difference(values: Mapping[int, float], baseline: Mapping[int, float]) -> tuple[Interval, bool]:
    """The interval of `values` less `baseline`, both by seed, and whether it is paired. Otherwise it is Welch's."""
    if values.keys() == baseline.keys():
        return of_mean([value - baseline[seed] for seed, value in values.items()]), True
    sides = [list(values.values()), list(baseline.values())]
    mean = statistics.fmean(sides[0]) - statistics.fmean(sides[1])
    if min(map(len, sides)) < 2:
        return Interval(mean), False
    total = sum(parts := [*map(_variance_of_mean, sides)])
    spread = sum(part**2 / (len(side) - 1) for part, side in zip(parts, sides, strict=True))
    return _around(mean, total, total**2 / spread if spread else 1), False


def _variance_of_mean(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)


def _around(mean: float, variance: float, freedom: float) -> Interval:
    from scipy.special import stdtrit

    half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Interval(mean, mean - half, mean + half)
