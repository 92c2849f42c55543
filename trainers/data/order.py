"""The order of the training frames, as a function of the seed and of the sample's number in the run."""

from collections.abc import Sequence

import numpy as np

from robots.randomness import generator

_ROUND = 10_000  # samples, of which each dataset of a mixture gets exactly its share


class Order:
    """Maps a sample's number to a row. Each dataset has its own shuffled epochs, and they take turns by their weights.

    Args:
        rows: The training rows of each dataset.
    """

    def __init__(self, rows: Sequence[np.ndarray], weights: np.ndarray, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._shares = np.maximum(1, np.round(weights * _ROUND)).astype(int)
        self._round = -1, np.arange(0), np.arange(0)
        self._epochs = [(-1, np.arange(0))] * len(rows)

    def row(self, sample: int) -> int:
        number, place = self._turn(sample)
        epoch, offset = divmod(place, len(self._rows[number]))
        if self._epochs[number][0] != epoch:
            self._epochs[number] = epoch, generator(self._seed, "order", number, epoch).permutation(self._rows[number])
        return int(self._epochs[number][1][offset])

    def _turn(self, sample: int) -> tuple[int, int]:
        """The dataset whose turn it is, and how many turns it has had."""
        round_, offset = divmod(sample, int(self._shares.sum()))
        if self._round[0] != round_:
            turns = generator(self._seed, "mixture", round_).permutation(
                np.repeat(range(len(self._rows)), self._shares)
            )
            earlier = np.empty_like(turns)
            earlier[np.argsort(turns, kind="stable")] = np.concatenate([np.arange(share) for share in self._shares])
            self._round = round_, turns, earlier
        number = int(self._round[1][offset])
        return number, int(round_ * self._shares[number] + self._round[2][offset])
