"""Exact statistics over every frame, in one pass and in float64."""

import math

import numpy as np
import xxhash

from robots.datasets.reader import Dataset
from robots.norm_stats.files import NormStats, Stats
from robots.transforms.chain import Transform

_TAIL = 0.01
_BLOCK_VALUES = 2**21


def compute(dataset: Dataset, transform: Transform, horizon: int) -> NormStats:
    """Statistics of the state, and of all steps of every chunk of actions, as they are after `transform`."""
    summaries = {"state": Summary(len(dataset)), "actions": Summary(len(dataset) * horizon)}
    block = max(1, _BLOCK_VALUES // (horizon * dataset.actions.shape[1]))
    for start in range(0, len(dataset), block):
        rows = np.arange(start, min(start + block, len(dataset)))
        sample = transform.forward({"state": dataset.state[rows], "actions": dataset.action_chunks(rows, horizon)})
        for key, summary in summaries.items():
            summary.add(sample[key].reshape(-1, sample[key].shape[-1]))
    return {key: summary.result() for key, summary in summaries.items()}


def fingerprint(dataset: Dataset, settings: object) -> str:
    """Changes when the dataset's numbers do, or the `repr` of the settings under which statistics are computed."""
    digest = xxhash.xxh3_128(repr(settings).encode())
    for array in (dataset.episode_bounds, dataset.state, dataset.actions):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Summary:
    """Mean, population deviation, and linearly interpolated q01 and q99 of a stream of `total` rows.

    Those quantiles depend only on the outer hundredth at each end, so that is all that is kept.
    """

    def __init__(self, total: int) -> None:
        self._position = _TAIL * (total - 1)
        self._count = 0
        self._mean = self._squares = np.zeros(())
        self._tails: list[tuple[_Smallest, _Smallest]] = []

    def add(self, rows: np.ndarray) -> None:
        columns = np.ascontiguousarray(rows.T, np.float64)
        mean = columns.mean(axis=1)
        shift, share = mean - self._mean, len(rows) / (self._count + len(rows))
        squares = np.square(columns - mean[:, None]).sum(axis=1)
        self._squares = self._squares + squares + shift**2 * self._count * share
        self._mean = self._mean + shift * share
        self._count += len(rows)

        keep = math.floor(self._position) + 2
        self._tails = self._tails or [(_Smallest(keep), _Smallest(keep)) for _ in columns]
        for column, (low, high) in zip(columns, self._tails, strict=True):
            low.add(column)
            high.add(-column)

    def result(self) -> Stats:
        return Stats(
            mean=self._mean,
            std=np.sqrt(self._squares / self._count),
            q01=np.array([low.at(self._position) for low, _ in self._tails]),
            q99=np.array([0 - high.at(self._position) for _, high in self._tails]),
        )


class _Smallest:
    """The `keep` smallest values of a stream."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._parts: list[np.ndarray] = []
        self._held = 0
        self._bound = math.inf

    def add(self, values: np.ndarray) -> None:
        self._parts.append(values[values < self._bound])
        self._held += len(self._parts[-1])
        if self._held >= 2 * self._keep:
            kept = np.partition(np.concatenate(self._parts), self._keep - 1)[: self._keep].copy()
            self._parts, self._held, self._bound = [kept], self._keep, kept[-1]

    def at(self, position: float) -> float:
        """The value at a fractional place in the sorted stream."""
        ordered = np.sort(np.concatenate(self._parts))
        return float(np.interp(position, np.arange(len(ordered)), ordered))
