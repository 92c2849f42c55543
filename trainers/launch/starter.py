"""Starts a run's algorithm: in this process, or on Ray's workers."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from robots.transforms import Transform, custom
from trainers.algorithms.grpo.preflight import LanguageIngredients
from trainers.algorithms.grpo.training import GRPOTraining
from trainers.algorithms.ingredients import Ingredients
from trainers.algorithms.robot_grpo.preflight import RobotGRPOIngredients
from trainers.algorithms.robot_grpo.training import RobotGRPOTraining
from trainers.algorithms.supervised.preflight import SupervisedIngredients
from trainers.algorithms.supervised.training import SupervisedTraining
from trainers.backends.placement import Placement
from trainers.core.sharding import Team
from trainers.launch import cluster
from trainers.launch.cluster.rendezvous import Door
from trainers.runs.interface import Algorithm

if TYPE_CHECKING:
    from trainers.launch.cluster.remote import WorkerGroup


class Starter(contextlib.ExitStack):
    """Leaving it closes all that it has started. `door` is where the other nodes wait, if there are any."""

    def __init__(self, door: Door | None) -> None:
        super().__init__()
        self._door = door
        self._group: WorkerGroup | None = None

    def start(self, ingredients: Ingredients) -> Algorithm:
        """May be called again, after an attempt that failed or when the workers have been restarted."""
        config = ingredients.config
        if not cluster.is_wanted(config):
            return self.enter_context(contextlib.closing(_build(ingredients, {}, None)))
        if self._group is None:
            from trainers.launch.cluster.connection import connect

            capacity = self.enter_context(connect(config, self._door))
            from trainers.launch.cluster.remote import WorkerGroup  # only now: Ray reads its switches as it is imported

            self._group = self.enter_context(contextlib.closing(WorkerGroup(config, capacity, ingredients.folders)))
        transforms = {name: custom.registered(name) for name in getattr(config.data, "transforms", ())}
        self._group.start(functools.partial(_build, ingredients, transforms))
        return self._group


def _build(ingredients: Ingredients, transforms: Mapping[str, type[Transform]], team: Team | None) -> Algorithm:
    custom.adopt(transforms)
    placement = Placement.of(ingredients.config, team)
    if isinstance(ingredients, LanguageIngredients):
        return GRPOTraining(ingredients, placement)
    if isinstance(ingredients, RobotGRPOIngredients):
        return RobotGRPOTraining(ingredients, placement)
    assert isinstance(ingredients, SupervisedIngredients)
    return SupervisedTraining(ingredients, placement)
