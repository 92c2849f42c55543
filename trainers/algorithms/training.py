"""The part of a `Training` that is the same for every algorithm: its learners, and saving and reporting on them."""

import abc
import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainers.algorithms.interface import Ingredients
from trainers.backends.interface import Blueprint, Learner, Objective
from trainers.backends.placement import Placement
from trainers.backends.update import Update, update
from trainers.checkpoint.manifest import Facts
from trainers.checkpoint.state import saved_state_of, write_arrays
from trainers.core.batch import Arrays, Metrics
from trainers.core.leaves import Source
from trainers.core.pointers import resolve
from trainers.models.memory import GIB
from trainers.runs.interface import Saving
from trainers.runs.run import Run
from trainers.system import watchdog

log = logging.getLogger(__name__)

LEARNER_METRICS = ("loss", "grad_norm", "learning_rate", "param_norm", "skipped_steps", "step_seconds")


class LearnerTraining(abc.ABC):
    """The base of an algorithm's `Training`, with one served learner and any number of others.

    A subclass calls `load`, and adds `step`.

    Args:
        facts: What a resume needs to know of how this training was planned.

    Attributes:
        others: The learners that are saved but not served, by name.
        progress: JSON values that a resume gets back. Change them only when a step completes.
        resources: An `ExitStack` of whatever must be closed along with the training.
    """

    learner: Learner

    def __init__(self, ingredients: Ingredients, placement: Placement, facts: Facts) -> None:
        self.config: Any = ingredients.config
        self.placement, self.attachments = placement, ingredients.attachments(facts)
        self.devices = [placement.device] * placement.own_devices
        self.others: dict[str, Learner] = {}
        self.progress = dict(ingredients.earlier.get("progress", {}))
        self.resources = contextlib.ExitStack()
        self._ingredients = ingredients

    @abc.abstractmethod
    def step(self, step: int) -> Metrics:
        """Take the step that follows `step` finished ones, and return its metrics. See `Training.step`."""

    def load(
        self, *, recompute: bool = False, mirrored: bool | None = None, updates_per_step: int = 1, idle_steps: int = 0
    ) -> None:
        """Put the served model on the device, with its optimizer's state. If that fails, `resources` are closed.

        Args:
            mirrored: Whether a mesh keeps whole copies of the weights. None leaves that to the config.
            idle_steps: The run's first steps, in which this model is not updated.
        """
        config, ingredients = self.config, self._ingredients
        with contextlib.ExitStack() as failing, watchdog.phase("loading the weights"):
            failing.callback(self.close)
            resolve(config.algorithm.code_on(config.backend))  # a wrong pointer is refused before the run has a folder
            options = self.placement.options(config, recompute=recompute, mirrored=mirrored)
            blueprint = ingredients.model.blueprint(options)
            state, updates = (
                ingredients.starting_state(),
                max(0, ingredients.first_step - idle_steps) * updates_per_step,
            )
            self.learner = self.placement.backend.learner(blueprint, config.optimizer, config.ema_decay, state, updates)
            failing.pop_all()
        if blueprint.mesh:
            log.info("Weights and gradients are exchanged %s.", "once a step" if blueprint.is_mirrored else "by layer")
        log.debug("Holding %d bytes of weights.", self.learner.weight_bytes())

    def load_other(self, name: str, blueprint: Blueprint, fresh: Source, *, updates_per_step: int = 1) -> Learner:
        """Add a learner that is not served, such as a critic. A new run starts it from `fresh`."""
        resumed, updates = self._ingredients.resumed, self._ingredients.first_step * updates_per_step
        state: Mapping[Any, Source] = saved_state_of(resumed, name) if resumed else {"params": fresh}
        self.others[name] = self.placement.backend.learner(blueprint, self.config.optimizer, None, state, updates)
        return self.others[name]

    def update(
        self, step: int, micro_batches: Iterable[Arrays], weight: float | Sequence[float], *, replayable: bool = False
    ) -> Update:
        """Take one update of the served learner on the algorithm's objective, at the learning rate of `step`."""
        config = self.config
        objective = Objective(config.algorithm.code_on(config.backend), config.algorithm, replayable)
        rate, max_norm = config.lr_schedule.learning_rate(step), config.optimizer.clip_gradient_norm
        return update(
            self.learner, objective, micro_batches, self.placement, weight=weight, learning_rate=rate, max_norm=max_norm
        )

    def inspect(self, step: int) -> Metrics:
        kernels = [leaf for leaf in self.learner.blueprint.leaves if leaf.is_kernel]
        rate = self.config.lr_schedule.learning_rate(step - 1)
        return {"learning_rate": rate, "param_norm": self.learner.norm("params", kernels)}

    def evaluate(self) -> Metrics:
        return {}

    def take_samples(self) -> list[dict[str, Any]]:
        return []

    def save(self, folder: Path) -> Saving:
        return Saving(write_arrays(folder, self.learner, self.others, self.config, self.placement.team), self.progress)

    def finish(self, run: Run) -> None:
        if peak := self.learner.peak_memory_bytes():
            log.info("Peak device memory: %.1f GiB.", peak / GIB)

    def close(self) -> None:
        self.resources.close()
