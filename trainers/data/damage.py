"""Keeps count of the frames that a run skips because a picture of theirs does not decode."""

import logging

from robots.datasets import Mixture
from robots.errors import DataError

log = logging.getLogger(__name__)

Damage = dict[int, str]
"""The cause for each damaged row."""

_SHOWN = 20


class DamageLog:
    """Names each damaged frame once: the first few in the terminal, and all in the run's log.

    Each process counts the frames that it has met since it started.
    """

    def __init__(self, data: Mixture, max_fraction: float) -> None:
        self._data, self._max_fraction = data, max_fraction
        self._rows: Damage = {}

    def note(self, damage: Damage) -> None:
        for row, cause in damage.items():
            if row not in self._rows:
                self._rows[row] = cause
                level = logging.WARNING if len(self._rows) <= _SHOWN else logging.DEBUG
                more = " Further ones are named in train.log alone." * (len(self._rows) == _SHOWN)
                log.log(level, "Skipping %s, and taking another sample. %s%s", self._data.describe(row), cause, more)

    def check(self) -> None:
        """Raise `DataError` if more of the data is damaged than the run allows."""
        if len(self._rows) > self._max_fraction * len(self._data):
            raise DataError(
                f"{len(self._rows)} of {len(self._data)} frames have a damaged picture, which is over "
                f"{100 * self._max_fraction:g}%. The last: {[*self._rows.values()][-1]} Or pass a larger "
                "--data.max-damaged-fraction."
            )
