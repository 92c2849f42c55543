"""Prepares the batches of the next steps while the device works on this one."""

import itertools
from concurrent.futures import Future

from registry.schema import RobotConfig
from trainers.core.batch import Arrays, join
from trainers.data.batches import Batches
from trainers.data.damage import Damage
from trainers.system.workers import Workers

_STEPS_AHEAD = 3


class Loader:
    """Gives the samples at `places` of each step's batch.

    The workers split every batch between them, so the first one comes as early as it can.
    """

    def __init__(self, batches: Batches, config: RobotConfig, first_step: int, places: range) -> None:
        self._batches, self._config = batches, config
        count = min(config.num_workers, len(places))
        self._workers = Workers(batches.training_with_damage, count) if count else None
        bounds = [places.start + len(places) * index // max(1, count) for index in range(max(1, count) + 1)]
        self._shares = list(itertools.starmap(range, itertools.pairwise(bounds)))
        self._ordered: dict[int, list[Future[tuple[Arrays, Damage]]]] = {}
        self._order_from(first_step)

    def get(self, step: int, damage: Damage | None = None) -> Arrays:
        """The step's samples. `damage` receives the rows that others stand in for."""
        self._order_from(step)
        if self._workers is None:
            parts = [self._batches.training_with_damage(step, self._shares[0])]
        else:
            parts = [part.result() for part in self._ordered.pop(step)]
        if damage is not None:
            damage.update(item for _, found in parts for item in found.items())
        return join([arrays for arrays, _ in parts])

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _order_from(self, first: int) -> None:
        for step in range(first, min(first + 1 + _STEPS_AHEAD, self._config.num_train_steps)):
            if self._workers and step not in self._ordered:
                self._ordered[step] = [self._workers.submit(step, places) for places in self._shares]
