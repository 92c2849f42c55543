"""Which episodes, or prompts, a run holds out for validation."""

import math
from collections.abc import Sequence

import numpy as np

from registry.schema import RobotConfig
from robots.datasets import Mixture
from robots.errors import DataError
from robots.randomness import generator

_FIRST_CHOICES = 5


def held_out(numbers: Sequence[int], fraction: float, seed: int, split_seed: int | None) -> list[int]:
    """Those of `numbers` that are held out.

    Without a `split_seed` they are drawn among those present: at least one, if any are asked for, and never all. With
    one, all whole numbers are cut into blocks of 1 / `fraction`, and one of each block is drawn. So a number's fate
    does not depend on which others are present. The first block's is among the first five, so that few suffice.
    """
    if not fraction:
        return []
    if split_seed is None:
        count = min(len(numbers) - 1, max(1, round(fraction * len(numbers))))
        return [
            numbers[place] for place in np.sort(generator(seed, "held-out episodes").permutation(len(numbers))[:count])
        ]
    drawn = set()
    for block in {math.floor(number * fraction) + near for number in numbers for near in (-1, 0, 1)}:
        first, end = (math.ceil(round(own / fraction, 6)) for own in (block, block + 1))
        drawn.add(
            int(generator(split_seed, "split", block).integers(first, end if block else min(end, _FIRST_CHOICES)))
        )
    return [number for number in numbers if number in drawn]


def held_out_episodes(config: RobotConfig, data: Mixture) -> list[list[int]]:
    """The numbers of the held-out episodes of each dataset."""
    settings = config.data
    parts = [held_out(own.indices, settings.val_fraction, config.seed, settings.split_seed) for own in data.datasets]
    if settings.val_episodes:
        if absent := sorted(set(settings.val_episodes) - set(data.datasets[0].indices)):
            raise DataError(
                f"Episode {absent[0]} is not among those that are used of {data.datasets[0].root}. Correct "
                "--data.val-episodes, --data.episodes or --data.exclude-episodes."
            )
        parts[0] = sorted(set(settings.val_episodes))
    for dataset, part in zip(data.datasets, parts, strict=True):
        if len(part) == len(dataset.indices):
            raise DataError(
                f"All episodes of {dataset.root} would be held out. Pass fewer --data.val-episodes, a smaller "
                "--data.val-fraction, or another --data.split-seed."
            )
    if settings.holds_out and not any(parts):
        if all(len(dataset.indices) == 1 for dataset in data.datasets):
            raise DataError("The dataset has one episode, so none can be held out. Pass --data.val-fraction 0.")
        raise DataError(
            "The split holds out none of these episodes. Pass --data.val-episodes, a larger --data.val-fraction, or "
            "another --data.split-seed."
        )
    return parts


def training_part(config: RobotConfig, data: Mixture) -> Mixture:
    """The data without its held-out episodes, from which alone statistics and action tokenizers are fitted."""
    if not config.data.holds_out:
        return data
    parts = zip(data.datasets, held_out_episodes(config, data), strict=True)
    return Mixture([dataset.choose((), part) for dataset, part in parts], data.weights.tolist())


def is_held_out(config: RobotConfig, data: Mixture) -> list[np.ndarray]:
    """For each dataset, whether each of its rows is held out."""
    parts = zip(data.datasets, held_out_episodes(config, data), strict=True)
    return [np.isin(dataset.indices, part).repeat(np.diff(dataset.episode_bounds)) for dataset, part in parts]
