"""Prepares the batches of the next steps while the device works on this one."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from registry.schema import RobotConfig
from trainers.core.batch import Arrays, join
from trainers.data.batches import Batches
from trainers.data.damage import Damage
from trainers.system.workers import Workers

_STEPS_AHEAD = 3


class Loader:
    """Gives the samples at `places` of each step's batch.

    The workers split every batch between them, so the first one comes as early as it can.

    Args:
        staged: Is given each batch of the workers ahead of its step, and on another thread.
    """

    def __init__(
        self,
        batches: Batches,
        config: RobotConfig,
        first_step: int,
        places: range,
        staged: Callable[[Arrays], Arrays] = lambda arrays: arrays,
    ) -> None:
        self._batches, self._config, self._staged = batches, config, staged
        count = min(config.num_workers, len(places))
        self._workers = Workers(batches.training_with_damage, count) if count else None
        bounds = [places.start + len(places) * index // max(1, count) for index in range(max(1, count) + 1)]
        self._shares = list(itertools.starmap(range, itertools.pairwise(bounds)))
        self._ordered: dict[int, Future[tuple[Arrays, Damage]]] = {}
        self._joiner = ThreadPoolExecutor(1)  # copying large pictures takes a good part of a small model's step
        self._order_from(first_step)

    def get(self, step: int, damage: Damage | None = None) -> Arrays:
        """The step's samples. `damage` receives the rows that others stand in for."""
        self._order_from(step)
        if self._workers is None:
            arrays, found = self._batches.training_with_damage(step, self._shares[0])
        else:
            arrays, found = self._ordered.pop(step).result()
        if damage is not None:
            damage.update(found)
        return arrays

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._joiner.shutdown(cancel_futures=True)

    def _order_from(self, first: int) -> None:
        for step in range(first, min(first + 1 + _STEPS_AHEAD, self._config.num_train_steps)):
            if self._workers and step not in self._ordered:
                parts = [self._workers.submit(step, places) for places in self._shares]
                self._ordered[step] = self._joiner.submit(self._joined, parts)

    def _joined(self, parts: list[Future[tuple[Arrays, Damage]]]) -> tuple[Arrays, Damage]:
        arrays, damages = zip(*(part.result() for part in parts), strict=True)
        return self._staged(join(arrays)), {row: cause for damage in damages for row, cause in damage.items()}
