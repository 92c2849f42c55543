"""Starts a run's algorithm: in this process, or on Ray's workers."""

import contextlib
import functools
from typing import TYPE_CHECKING

from registry.extensions import Extensions, extensions_of
from trainers.algorithms.interface import Ingredients, algorithm_of
from trainers.backends.placement import Placement
from trainers.core import cluster
from trainers.core.sharding import Team
from trainers.launch.checks import misfits
from trainers.launch.cluster.rendezvous import Door
from trainers.runs.interface import Training

if TYPE_CHECKING:
    from trainers.launch.cluster.remote import WorkerGroup


class Starter(contextlib.ExitStack):
    """Starts trainings, and closes them all on exit. `door` is where the other nodes wait, if there are any."""

    def __init__(self, door: Door | None) -> None:
        super().__init__()
        self._door = door
        self._group: WorkerGroup | None = None

    def start(self, ingredients: Ingredients) -> Training:
        """Start the training.

        This may be called again, after a failed attempt or when the workers have been restarted.
        """
        config = ingredients.config
        if not cluster.is_wanted(config):
            return self.enter_context(contextlib.closing(_build(ingredients, None)))
        if self._group is None:
            from trainers.launch.cluster.connection import connect

            capacity = self.enter_context(connect(config, self._door))
            from trainers.launch.cluster.remote import WorkerGroup  # only now: Ray reads its switches as it is imported

            self._group = self.enter_context(contextlib.closing(WorkerGroup(config, capacity, ingredients.folders)))
        self._group.start(functools.partial(_build_on_worker, ingredients, extensions_of(config)))
        return self._group


def _build(ingredients: Ingredients, team: Team | None) -> Training:
    return algorithm_of(ingredients.config).start(ingredients, Placement.of(ingredients.config, misfits, team))


def _build_on_worker(ingredients: Ingredients, extensions: Extensions, team: Team) -> Training:
    extensions.adopt()
    return _build(ingredients, team)
