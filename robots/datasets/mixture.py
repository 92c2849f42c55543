"""One or more recordings of a robot, each with its share of the samples."""

from collections.abc import Sequence

import numpy as np

from robots.datasets.reader import Dataset
from robots.spec import SLOTS, Slot


class Mixture:
    """Rows count through the datasets in order.

    Args:
        weights: Relative shares. Without them, every frame counts the same.
    """

    def __init__(self, datasets: Sequence[Dataset], weights: Sequence[float] = ()) -> None:
        self.datasets = list(datasets)
        self.robot = datasets[-1].layout.robot
        self.offsets = np.cumsum([0, *map(len, datasets)])
        shares = np.array(weights or np.diff(self.offsets), np.float64)
        self.weights = shares / shares.sum()

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The inputs for which any of the datasets has a camera."""
        return tuple(slot for slot in SLOTS if any(slot in dataset.layout.cameras for dataset in self.datasets))

    @property
    def tasks(self) -> set[str]:
        return {task for dataset in self.datasets for task in dataset.tasks}

    def locate(self, row: int) -> tuple[int, int]:
        """The position of the row's dataset, and the row in it."""
        number = int(self.offsets.searchsorted(row, side="right")) - 1
        return number, int(row - self.offsets[number])

    def describe(self, row: int) -> str:
        """Where a user finds the row."""
        number, row = self.locate(row)
        dataset = self.datasets[number]
        position = int(dataset.episode_of(row))
        place = f"episode {dataset.metadata.episodes[position].index}, frame {row - dataset.episode_bounds[position]}"
        return place if len(self.datasets) == 1 else f"{place} of {dataset.metadata.root.name}"
