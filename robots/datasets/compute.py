"""Computes exact normalisation statistics over every frame, in one pass and in float64."""

from collections.abc import Iterator

import numpy as np
import xxhash

from robots.datasets import Episodes, Mixture
from robots.norm_stats.summary import Measured, Summary, pooled
from robots.randomness import generator
from robots.transforms.chain import Transform

_BLOCK_VALUES = 2**21


def compute(
    data: Episodes | Mixture, transform: Transform, horizon: int, max_frames: int | None = None
) -> dict[str, Measured]:
    """Statistics of the state, and of all steps of every chunk of actions, as they are after `transform`.

    Each dataset of a mixture counts by its weight. With `max_frames`, about so many frames are drawn at random.
    """
    mixture = data if isinstance(data, Mixture) else Mixture([data])
    summaries: dict[str, list[Summary]] = {"state": [], "actions": []}
    for dataset, weight in zip(mixture.datasets, mixture.weights, strict=True):
        rows = chosen_rows(dataset, weight, max_frames if max_frames and max_frames < len(mixture) else None)
        summaries["state"].append(Summary(len(rows), weight))
        summaries["actions"].append(Summary(len(rows) * horizon, weight))
        for block in transformed(dataset, rows, transform, horizon):
            for key, values in block.items():
                summaries[key][-1].add(values)
    return {key: pooled(parts) for key, parts in summaries.items()}


def chosen_rows(dataset: Episodes, weight: float, max_frames: int | None) -> np.ndarray:
    """The rows that statistics cover: all, or the dataset's share of `max_frames`, the same each time."""
    if max_frames is None or (count := max(1, round(max_frames * weight))) >= len(dataset):
        return np.arange(len(dataset))
    return np.sort(generator(0, "statistics").choice(len(dataset), count, replace=False))


def transformed(
    dataset: Episodes, rows: np.ndarray, transform: Transform, horizon: int
) -> Iterator[dict[str, np.ndarray]]:
    """The rows' `state` and `actions` as [values, width], a block at a time."""
    size = max(1, _BLOCK_VALUES // (horizon * dataset.actions.shape[1]))
    for block in (rows[start : start + size] for start in range(0, len(rows), size)):
        sample = transform.forward({"state": dataset.state[block], "actions": dataset.action_chunks(block, horizon)})
        yield {key: sample[key].reshape(-1, sample[key].shape[-1]) for key in ("state", "actions")}


def fingerprint(mixture: Mixture, settings: object) -> str:
    """A hash of the data's numbers, and of the `repr` of the settings under which statistics are computed."""
    digest = xxhash.xxh3_128(repr((settings, mixture.weights.tolist())).encode())
    for dataset in mixture.datasets:
        for array in (dataset.episode_bounds, dataset.state, dataset.actions):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
