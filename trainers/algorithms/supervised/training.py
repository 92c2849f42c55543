"""Supervised training: a step is one update on a batch of recorded actions."""

import collections
import contextlib
import logging
import math
import time

from robots.errors import UserError, abridged
from robots.files import nearest_existing
from trainers.algorithms.evaluation import RunEvaluation
from trainers.algorithms.supervised.ingredients import SupervisedIngredients
from trainers.algorithms.supervised.validation import val_action_error, val_loss
from trainers.algorithms.training import LearnerTraining
from trainers.backends.placement import Placement
from trainers.backends.update import Update
from trainers.core.batch import Metrics, split
from trainers.core.leaves import count
from trainers.data import statistics
from trainers.data.cache_filler import CacheFiller, cache_folder
from trainers.data.damage import Damage, DamageLog
from trainers.data.loader import Loader
from trainers.errors import NoBatchError, SkippedUpdate
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena
from trainers.models import memory
from trainers.runs.run import Run
from trainers.system import watchdog
from trainers.system.workers import WorkerError

log = logging.getLogger(__name__)


class SupervisedTraining(LearnerTraining):
    """Imitation in progress. Data workers prepare the next batches, and the frame cache fills beside them."""

    _ingredients: SupervisedIngredients

    def __init__(self, ingredients: SupervisedIngredients, placement: Placement) -> None:
        config, model, team = ingredients.config, ingredients.model, placement.team
        earlier = ingredients.earlier.get("micro_batch_size")
        self._fit = memory.fit(model, placement.device, devices=placement.devices, earlier=earlier, uneven=True)
        super().__init__(ingredients, placement, {"micro_batch_size": self._fit.micro_batch_size})
        self._sizes = [size * placement.own_devices for size in self._fit.sizes(config.batch_size // placement.devices)]
        self._batches = ingredients.batches()
        self._damage = DamageLog(ingredients.data, config.data.max_damaged_fraction)
        self._describe()

        # First, so that they work while the weights load.
        places = team.share(config.batch_size)
        self._loader = Loader(self._batches, config, ingredients.first_step, places, placement.backend.staged)
        self.resources.callback(self._loader.close)
        if team.local_rank == 0 and (folder := cache_folder(config)):
            shared = nearest_existing(folder).stat().st_dev == nearest_existing(Run.of(config).path).stat().st_dev
            cap, reserve = int(config.frame_cache_gb * 1e9), memory.GIB + 2 * memory.checkpoint_bytes(model) * shared
            self.resources.callback(CacheFiller(self._batches.frame_caches, folder, cap, reserve).close)
        self._evaluation = None
        if ingredients.setup:
            arena = self.resources.enter_context(contextlib.closing(Arena(ingredients.setup, team, placement.total)))
            self._evaluation = RunEvaluation(arena, config, self._policy, placement.total)
        self.load(recompute=self._fit.recompute, mirrored=self._fit.mirrored)

    def step(self, step: int) -> Metrics:
        start, damage = time.perf_counter(), Damage()
        with watchdog.phase(f"waiting for the data of step {step + 1}"), self.placement.fetching_batch():
            try:
                micro_batches = split(self._loader.get(step, damage), self._sizes)
                self._damage.note(damage)
                self._damage.check()
            except (UserError, WorkerError) as error:
                raise NoBatchError(str(error)) from error
        waited = time.perf_counter() - start
        result = self.update(step, micro_batches, [size / sum(self._sizes) for size in self._sizes], replayable=True)
        if not result.was_applied:
            raise SkippedUpdate(self._blame(step, result))
        means = {name: total / len(result.losses) for name, total in result.sums.items()}
        return means | {"loss": result.loss, "grad_norm": result.grad_norm, "data_wait_seconds": waited}

    def evaluate(self) -> Metrics:
        metrics, placement = dict[str, float](), self.placement
        if len(self._batches.validation_rows):
            size, network, damage = self._sizes[0] * placement.team.size, self.learner.served, Damage()
            metrics |= val_loss(self._batches, network, placement, size, damage)
            metrics |= val_action_error(self._batches, self._ingredients.model, network, placement, size, damage)
            self._damage.note(damage)
        return metrics | (self._evaluation.metrics() if self._evaluation else {})

    def finish(self, run: Run) -> None:
        super().finish(run)
        if self._evaluation:
            curves = ("loss", "val_loss", "success_rate")
            self._evaluation.write_report(run, curves, "loss.png", writes=self.placement.team.rank == 0)

    def _blame(self, step: int, result: Update) -> str:
        """Names the samples whose loss was not finite. Where only the gradient is not finite, any may be the cause."""
        rows = self._batches.rows(step, range(self.config.batch_size))
        guilty = [row for row, loss in zip(rows, result.losses, strict=True) if not math.isfinite(loss)]
        names = [self._ingredients.data.describe(row) for row in dict.fromkeys(guilty or rows)]
        log.debug("Samples: %s.", "; ".join(names))
        return (
            f"The loss is {result.loss:.4g} and the gradient's norm {result.grad_norm:.4g}. "
            f"{'The loss is not finite on' if guilty else 'The batch has'} {abridged(names)}."
        )

    def _policy(self) -> Policy:
        return Policy.of(self._ingredients.model, self.learner.served, self._ingredients.statistics.values)

    def _describe(self) -> None:
        config, model, data = self.config, self._ingredients.model, self._ingredients.data
        for dataset, weight in zip(data.datasets, data.weights, strict=True):
            seen = [f"{key} as {slot}" for slot, key in dataset.cameras.items() if slot in model.shape.cameras]
            share = f", {weight:.1%} of the samples" * (len(data.datasets) > 1)
            log.info(
                "Data: %s, %d episodes%s. Cameras: %s.",
                dataset.root,
                len(dataset.indices),
                share,
                ", ".join(seen) or "none",
            )
        if unseen := [slot for slot in data.slots if slot not in model.shape.cameras]:
            log.warning("%s has no input for the camera %s.", config.model.title, ", ".join(unseen))
        training, held_out = len(self._batches.training_rows), len(self._batches.validation_rows)
        log.info("Robot: %s. %d frames to train on, %d held out.", data.robot.name, training, held_out)
        origin = "borrowed" if statistics.is_borrowed(config.data) else "fresh"
        origin = "the checkpoint's" if self._ingredients.resumed else origin
        log.info("Statistics (%s): %s.", origin, self._ingredients.statistics.file)
        passes, pictures = collections.Counter(self._sizes), model.token_counts().get("pictures")
        log.info(
            "Step: %s on %s in %s; batch %d as %s; %sactivations %s. Training %s.",
            *(config.backend, self.placement.describe(), config.model.dtype),
            config.batch_size,
            " + ".join(f"{times} x {size * self.placement.team.size}" for size, times in passes.items()),
            "" if pictures is None else f"{pictures + model.shape.prompt_length} prefix tokens a sample; ",
            "recomputed" if self._fit.recompute else "kept",
            count([leaf for leaf in model.leaves if leaf.trained]),
        )
