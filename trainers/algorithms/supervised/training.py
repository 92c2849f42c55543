"""Supervised training: a step is one update on a batch of recorded actions."""

import logging
import math
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from robots.errors import UserError, abridged
from robots.files import nearest_existing
from trainers.algorithms.supervised.preflight import SupervisedIngredients
from trainers.backends.interface import Blueprint
from trainers.backends.placement import Placement
from trainers.backends.update import Update, update
from trainers.checkpoint.state import write_arrays
from trainers.checkpoint.store import Written
from trainers.core.leaves import count
from trainers.data import statistics
from trainers.data.batches import Batches
from trainers.data.cache_filler import CacheFiller, cache_folder
from trainers.data.loader import Loader
from trainers.errors import NoBatchError, SkippedUpdate
from trainers.inference.policy import Policy
from trainers.inference.simulation.arena import Arena
from trainers.inference.simulation.evaluation import RunEvaluation
from trainers.inference.simulation.setup import setup_of
from trainers.models import memory
from trainers.models.pi0.inputs import split
from trainers.models.pi0.model import model_of
from trainers.models.pi0.table import is_kernel
from trainers.runs.run import Run
from trainers.system import watchdog
from trainers.system.workers import WorkerError

log = logging.getLogger(__name__)


class SupervisedTraining:
    def __init__(self, ingredients: SupervisedIngredients, placement: Placement) -> None:
        config = ingredients.config
        self._config, self._ingredients = config, ingredients

        self._placement, self._team = placement, placement.team
        self.devices = [placement.device] * placement.own_devices
        self._shape = ingredients.shape
        self._fit = memory.fit(
            config,
            self._shape,
            placement.device,
            devices=placement.devices,
            earlier=ingredients.earlier("micro_batch_size"),
        )
        self._blueprint = Blueprint.from_config(config, recompute=self._fit.recompute, mesh=placement.mesh)
        self._rows_at_once = self._fit.micro_batch_size * placement.own_devices
        self._leaves = self._blueprint.leaves
        self._trained = [leaf for leaf in self._leaves if leaf.trained]

        self._batches = Batches(
            config, ingredients.data, ingredients.statistics.values, ingredients.tokenizer, self._shape
        )
        self.attachments = ingredients.attachments(self._fit.micro_batch_size)
        self._describe()
        # First, so that it works while the weights load.
        self._loader = Loader(self._batches, config, ingredients.first_step, self._team.share(config.batch_size))
        self._filler = None
        if self._team.local_rank == 0 and (folder := cache_folder(config)):
            shared = nearest_existing(folder).stat().st_dev == nearest_existing(Run.of(config).path).stat().st_dev
            cap, reserve = int(config.frame_cache_gb * 1e9), memory.GIB + 2 * memory.checkpoint_bytes(config) * shared
            self._filler = CacheFiller(self._batches.frame_caches, folder, cap, reserve)
        self._arena = Arena(setup, self._team, placement.total) if (setup := setup_of(config)) else None
        self._evaluation = self._arena and RunEvaluation(self._arena, config, self._policy, placement.total)
        try:
            state = ingredients.starting_state(self._leaves)
            with watchdog.phase("loading the weights"):
                self.learner = placement.backend.learner(
                    self._blueprint, config.optimizer, config.ema_decay, state, ingredients.first_step
                )
        except BaseException:
            self.close()
            raise
        log.debug("Holding %d bytes of weights.", self.learner.weight_bytes())

    def step(self, step: int) -> dict[str, float]:
        start = time.perf_counter()
        try:
            with watchdog.phase(f"waiting for the data of step {step + 1}"):
                micro_batches = split(self._loader.get(step), self._rows_at_once)
        except (UserError, WorkerError) as error:
            raise NoBatchError(str(error)) from error
        waited = time.perf_counter() - start
        rate = self._config.lr_schedule.learning_rate(step)
        max_norm = self._config.optimizer.clip_gradient_norm
        result = update(self.learner, micro_batches, rate, max_norm, self._placement.gather)
        if not result.is_finite:
            raise SkippedUpdate(self._blame(step, result))
        return {"loss": result.loss, "grad_norm": result.grad_norm, "data_wait_seconds": waited}

    def inspect(self, step: int) -> dict[str, float]:
        return {
            "learning_rate": self._config.lr_schedule.learning_rate(step - 1),
            "param_norm": self.learner.norm("params", list(filter(is_kernel, self._leaves))),
        }

    def evaluate(self) -> dict[str, float]:
        metrics = {}
        if len(self._batches.validation_rows):
            size = self._rows_at_once * self._team.size
            losses = [
                self._placement.gather(self.learner.served.loss(batch).mean(axis=1).tolist())[:real]
                for batch, real in watchdog.paced(self._batches.validation(size, self._team.share(size)))
            ]
            metrics["val_loss"] = float(np.concatenate(losses).mean(dtype=np.float64))
        return metrics | (self._evaluation.metrics() if self._evaluation else {})

    def take_samples(self) -> list[dict[str, Any]]:
        return []

    def save(self, folder: Path) -> Future[list[Written]]:
        return write_arrays(folder, self.learner, self._leaves, self._config, self._team)

    def finish(self, run: Run) -> None:
        memory.report_peak(self.learner)
        if self._evaluation:
            curves = ("loss", "val_loss", "success_rate")
            self._evaluation.write_report(run, curves, "loss.png", writes=self._team.rank == 0)

    def close(self) -> None:
        self._loader.close()
        if self._filler:
            self._filler.close()
        if self._arena:
            self._arena.close()

    def _blame(self, step: int, result: Update) -> str:
        """Where only the gradient is not finite, any sample of the batch may be the cause."""
        rows = self._batches.rows(step, range(self._config.batch_size))
        guilty = [row for row, loss in zip(rows, result.losses, strict=True) if not math.isfinite(loss)]
        names = [self._ingredients.data.describe(row) for row in dict.fromkeys(guilty or rows)]
        log.debug("Samples: %s.", "; ".join(names))
        return (
            f"The loss is {result.loss:.4g} and the gradient's norm {result.grad_norm:.4g}. "
            f"{'The loss is not finite on' if guilty else 'The batch has'} {abridged(names)}."
        )

    def _policy(self) -> Policy:
        model = model_of(self.learner.served, self._blueprint.architecture, self._shape.action_horizon)
        stats, tokenizer = self._ingredients.statistics.values, self._ingredients.tokenizer
        return Policy(model, self._config, stats, tokenizer, self._shape.cameras, self._shape.prompt_length)

    def _describe(self) -> None:
        config, data = self._config, self._ingredients.data
        for dataset, weight in zip(data.datasets, data.weights, strict=True):
            cameras = ", ".join(f"{key} as {slot}" for slot, key in dataset.layout.cameras.items()) or "none"
            share = f", {weight:.1%} of the samples" * (len(data.datasets) > 1)
            log.info(
                "Data: %s, %d episodes%s. Cameras: %s.",
                dataset.metadata.root,
                len(dataset.metadata.episodes),
                share,
                cameras,
            )
        training, held_out = len(self._batches.training_rows), len(self._batches.validation_rows)
        log.info("Robot: %s. %d frames to train on, %d held out.", data.robot.name, training, held_out)
        source = (
            "the checkpoint's"
            if self._ingredients.resumed
            else "borrowed"
            if statistics.is_borrowed(config.data)
            else "fresh"
        )
        log.info("Statistics (%s): %s.", source, self._ingredients.statistics.file)
        log.info(
            "Step: %s on %s in %s; batch %d as %d x %d; %d prefix tokens a sample; activations %s. Training %s.",
            config.backend,
            self._placement.describe(),
            config.model.dtype,
            config.batch_size,
            config.batch_size // (self._fit.micro_batch_size * self._placement.devices),
            self._fit.micro_batch_size * self._placement.devices,
            self._shape.prefix_length(self._blueprint.architecture),
            "recomputed" if self._fit.recompute else "kept",
            count(self._trained),
        )
