"""Supervised training: a step is one update on a batch of recorded actions."""

import logging
import math
import time
from collections.abc import Mapping

import attrs
import numpy as np

from robots import norm_stats
from robots.files import nearest_existing
from trainers import backend as backends
from trainers import statistics
from trainers.backend import Blueprint, Group
from trainers.batches import Batches, batch_shape
from trainers.cache_filler import CacheFiller, cache_folder
from trainers.checkpoint.folder import TOKENIZER, Checkpoint
from trainers.checkpoint.state import Contents, saved_state
from trainers.evaluation import rollouts, success_rate, write_report
from trainers.leaves import Source
from trainers.loader import Loader
from trainers.model import Model
from trainers.pi0 import memory
from trainers.pi0.table import is_kernel
from trainers.policy import Policy
from trainers.preflight import Ingredients
from trainers.resuming import data_fingerprint
from trainers.run import Run
from trainers.starting_weights import count
from trainers.update import DivergedError, update

log = logging.getLogger(__name__)


class SupervisedTraining:
    def __init__(self, ingredients: Ingredients) -> None:
        config, resumed = ingredients.config, ingredients.resumed
        self._config, self._ingredients = config, ingredients
        self._data_fingerprint = data_fingerprint(ingredients.data)
        self.first_step = resumed.step if resumed else 0

        backend = backends.load(config.backend)
        self.device = backend.device()
        earlier = resumed.manifest if resumed and resumed.manifest else {}
        shape = batch_shape(config, ingredients.data, ingredients.tokenizer)
        recorded_length = earlier.get("batch_shape", {}).get("prompt_length", 0)
        self._shape = attrs.evolve(shape, prompt_length=max(shape.prompt_length, recorded_length))
        self._fit = memory.fit(config, self._shape, self.device, at_most=earlier.get("micro_batch_size"))
        self._blueprint = Blueprint.from_config(config, recompute=self._fit.recompute)
        self._leaves = self._blueprint.leaves
        self._trained = [leaf for leaf in self._leaves if leaf.trained]

        self._batches = Batches(
            config, ingredients.data, ingredients.statistics.values, ingredients.tokenizer, self._shape
        )
        self._describe()
        self._loader = Loader(self._batches, config, self.first_step)  # first, so that it works while the weights load
        self._filler = None
        if folder := cache_folder(config):
            shared = nearest_existing(folder).stat().st_dev == nearest_existing(Run.of(config).path).stat().st_dev
            cap, reserve = int(config.frame_cache_gb * 1e9), memory.GIB + 2 * memory.checkpoint_bytes(config) * shared
            self._filler = CacheFiller(self._batches.frame_caches, folder, cap, reserve)
        try:
            self._learner = backend.learner(
                self._blueprint, config.optimizer, config.ema_decay, self._starting_state(), self.first_step
            )
        except BaseException:
            self.close()
            raise

    def step(self, step: int) -> dict[str, float]:
        start = time.perf_counter()
        micro_batches = self._loader.get(step).split(self._fit.micro_batch_size)
        waited = time.perf_counter() - start
        rate = self._config.lr_schedule.learning_rate(step)
        result = update(self._learner, micro_batches, self._trained, rate, self._config.optimizer.clip_gradient_norm)
        return {**result._asdict(), "data_wait_seconds": waited}

    def inspect(self, step: int) -> dict[str, float]:
        return {
            "learning_rate": self._config.lr_schedule.learning_rate(step - 1),
            "param_norm": self._learner.norm("params", list(filter(is_kernel, self._leaves))),
        }

    def evaluate(self) -> dict[str, float]:
        metrics, settings = {}, self._config.algorithm
        if len(self._batches.validation_rows):
            batches = self._batches.validation(self._fit.micro_batch_size)
            losses = [self._learner.served.loss(batch)[:real] for batch, real in batches]
            metrics["val_loss"] = float(np.concatenate(losses).mean(dtype=np.float64))
        if settings.simulator:
            metrics["success_rate"] = success_rate(
                rollouts(self._policy(), settings.simulator, settings.eval_episodes, self._config.seed)
            )
        return metrics

    def contents(self) -> Contents:
        if not math.isfinite(self._learner.norm("params", self._trained)):
            raise DivergedError("The weights have overflowed, so they were not saved.")
        asset_id = statistics.asset_id(self._config.data)
        files = {f"assets/{asset_id}/{norm_stats.FILE_NAME}": self._ingredients.statistics.content}
        if self._ingredients.tokenizer.model is not None:
            files[TOKENIZER] = self._ingredients.tokenizer.model
        facts = {
            "asset_id": asset_id,
            "data_fingerprint": self._data_fingerprint,
            "batch_shape": attrs.asdict(self._shape),
            "micro_batch_size": self._fit.micro_batch_size,
        }
        return Contents(learner=self._learner, leaves=self._leaves, files=files, facts=facts)

    def finish(self, run: Run) -> None:
        if peak := self._learner.peak_memory_bytes():
            log.info("Peak device memory: %.1f GiB.", peak / memory.GIB)
        if self._config.algorithm.simulator:
            write_report(run, self._policy(), self._config)

    def close(self) -> None:
        self._loader.close()
        if self._filler:
            self._filler.close()

    def _starting_state(self) -> Mapping[Group, Source]:
        start = self._ingredients.start
        if isinstance(start, Checkpoint):
            log.info("Resuming from %s.", start.folder)
            return saved_state(start, self._leaves, with_ema=self._config.ema_decay is not None)
        start.report()
        return {"params": start.source}

    def _policy(self) -> Policy:
        model = Model(self._learner.served, self._blueprint.architecture, self._shape.action_horizon)
        return Policy(
            model, self._config, self._ingredients.statistics.values, self._ingredients.tokenizer, self._shape.cameras
        )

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
            self.device.name,
            config.model.dtype,
            config.batch_size,
            config.batch_size // self._fit.micro_batch_size,
            self._fit.micro_batch_size,
            self._shape.prefix_length(self._blueprint.architecture),
            "recomputed" if self._fit.recompute else "kept",
            count(self._trained),
        )
