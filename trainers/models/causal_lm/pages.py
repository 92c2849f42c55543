"""The host's record of which pages of the sampler's cache belong to which response."""

import numpy as np

PAGE = 64  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pages:
    """Hands out `count` pages, numbered from 1. Rows whose results are dropped write to page 0.

    Attributes:
        table: For each response, its pages in order, and then zeros.
    """

    def __init__(self, count: int, responses: int, capacity: int) -> None:
        self.table = np.zeros((responses, pages_for(capacity)), np.int32)
        self._users = np.zeros(1 + count, int)

    def take(self, responses: np.ndarray, tokens: np.ndarray, shared: int = 0) -> bool:
        """Give each response the pages that it lacks for so many `tokens`. If too few are free, none gets any.

        Args:
            shared: How many leading tokens the responses have in common. They share the pages that those fill.
        """
        table, common = self.table[responses], shared // PAGE
        lacking = (PAGE * np.arange(table.shape[1]) < tokens[:, None]) & (table == 0)
        new = lacking.copy()
        new[1:, :common] = False
        if len(free := 1 + np.flatnonzero(self._users[1:] == 0)) < new.sum():
            return False
        table[new] = free[: new.sum()]
        table[:, :common] = table[:1, :common]
        np.add.at(self._users, table[lacking], 1)
        self.table[responses] = table
        return True

    def release(self, responses: np.ndarray) -> None:
        table = self.table[responses]
        np.subtract.at(self._users, table[table > 0], 1)
        self.table[responses] = 0

    def places(self, responses: np.ndarray, shared: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the `shared` leading tokens of a group go: the position of each copy, and its place in the cache."""
        is_own = np.arange(shared) >= shared // PAGE * PAGE
        members, positions = np.nonzero(is_own | (np.arange(len(responses)) == 0)[:, None])
        return positions, PAGE * self.table[responses[members], positions // PAGE].astype(np.int64) + positions % PAGE
