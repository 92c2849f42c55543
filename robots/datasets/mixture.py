"""One or more recordings of a robot, each with its share of the samples."""

from collections.abc import Sequence

import numpy as np

from robots.datasets.episodes import Episodes
from robots.spec import Slot, in_slot_order


class Mixture:
    """Several recordings of one robot as one sequence of rows, which count through the datasets in order.

    Args:
        weights: Relative shares. Without them, every frame counts the same.
    """

    def __init__(self, datasets: Sequence[Episodes], weights: Sequence[float] = ()) -> None:
        self.datasets = list(datasets)
        self.robot = datasets[-1].robot
        self.offsets = np.cumsum([0, *map(len, datasets)])
        shares = np.array(weights or np.diff(self.offsets), np.float64)
        self.weights = shares / shares.sum()

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The camera slots for which any of the datasets has a camera."""
        return in_slot_order(slot for dataset in self.datasets for slot in dataset.cameras)

    @property
    def tasks(self) -> set[str]:
        return {task for dataset in self.datasets for task in dataset.tasks}

    def locate(self, row: int) -> tuple[int, int]:
        """The position of the row's dataset, and the row in it."""
        number = int(self.offsets.searchsorted(row, side="right")) - 1
        return number, int(row - self.offsets[number])

    def describe(self, row: int) -> str:
        """A row's episode and frame, in words for a message."""
        number, row = self.locate(row)
        dataset = self.datasets[number]
        position, frame = dataset.locate(row)
        place = f"episode {dataset.indices[position]}, frame {frame}"
        return place if len(self.datasets) == 1 else f"{place} of {dataset.root.name}"
