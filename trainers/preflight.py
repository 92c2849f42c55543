"""Finds everything that a run needs, and every reason why it could not start, before anything is changed.

The checks run first on what is on this machine, without a framework. If something is not, and they found nothing
wrong, they run again and fetch it.
"""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs
import numpy as np

import registry
from registry.diff import changes
from registry.schema import TrainConfig
from robots import sim
from robots.datasets import Dataset
from robots.errors import Findings
from robots.norm_stats import NormStats
from robots.tokenizers import Tokenizer
from trainers import backend as backends
from trainers import data, starting_weights, statistics
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.state import saved_state
from trainers.pi0 import memory
from trainers.pi0.architecture import Architecture
from trainers.pi0.table import leaves_of
from trainers.run import Run
from trainers.starting_weights import StartingWeights

log = logging.getLogger(__name__)

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Ingredients:
    """All that a run starts from. `config` has what was read from the dataset filled in."""

    config: TrainConfig
    dataset: Dataset
    tokenizer: Tokenizer
    stats: NormStats
    stats_file: Path
    start: StartingWeights | Checkpoint

    @property
    def resumed(self) -> Checkpoint | None:
        return self.start if isinstance(self.start, Checkpoint) else None


class Preflight:
    """One pass of the checks. It raises all that it finds as one `UserError`.

    Attributes:
        pending: What could not be checked, because it has yet to be downloaded or computed.
        ingredients: None while anything is pending.
    """

    def __init__(
        self, config: TrainConfig, *, fetch: bool, open_dataset: Callable[..., Dataset | None] = data.open_dataset
    ) -> None:
        self.config = config
        self.pending: list[str] = []
        self._fetch = fetch
        self._findings = Findings()

        self._check_settings()
        resumed = None
        with self._findings.check():
            resumed = self._check_run_folder()
        dataset = self._find("the dataset", lambda: open_dataset(config, fetch=fetch))
        if dataset:
            self.config = data.with_layout(config, dataset.layout)
            self._check_dataset(dataset)
        self._check_robot()
        tokenizer = self._find("the tokenizer", lambda: self._tokenizer(resumed))
        stats = self._find("the statistics", lambda: self._statistics(dataset, resumed))
        if fetch:
            self._findings.raise_if_any()  # before the largest download
        start = resumed or self._find("the weights", lambda: starting_weights.find(self.config, fetch=fetch))
        self._findings.raise_if_any()

        self.ingredients = None
        if dataset and tokenizer and stats and start:
            self.ingredients = Ingredients(
                config=self.config,
                dataset=dataset,
                tokenizer=tokenizer,
                stats=stats[0],
                stats_file=stats[1],
                start=start,
            )

    def _find(self, what: str, find: Callable[[], T | None]) -> T | None:
        with self._findings.check():
            if (found := find()) is None:
                self.pending.append(what)
            return found
        return None

    def _check_settings(self) -> None:
        config = self.config
        with self._findings.check():
            backends.require(config.backend)
        with self._findings.check():
            data.check_transforms(config.data)
        if config.micro_batch_size and config.batch_size % config.micro_batch_size:
            nearest = max(memory.micro_batch_sizes(config.batch_size, config.micro_batch_size))
            self._findings.add(
                f"micro_batch_size={config.micro_batch_size} does not divide batch_size={config.batch_size}. "
                f"Pass a divisor, such as --micro-batch-size {nearest}."
            )
        if config.fsdp_devices != 1:
            self._findings.add(
                f"fsdp_devices={config.fsdp_devices}, and trainbook trains on one device. Pass --fsdp-devices 1."
            )

    def _check_run_folder(self) -> Checkpoint | None:
        """Returns the checkpoint to continue from."""
        run = Run.of(self.config)
        run.check_may_start(self.config)
        existing = next(folder for folder in (run.path, *run.path.parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            self._findings.add(
                f"Cannot create {run.path}: {existing} is not a writable folder. Pass --checkpoint-base-dir."
            )
            return None
        needed, free = memory.checkpoint_bytes(self.config), shutil.disk_usage(existing).free
        if needed > free + needed * len(run.steps) * self.config.overwrite:
            self._findings.add(
                f"A checkpoint takes {needed / 1e9:.1f} GB, and {existing} has {free / 1e9:.1f} GB free. Make room, or "
                f"pass another --checkpoint-base-dir."
            )
        if not (self.config.resume and run.checkpoint):
            return None
        resumed = Checkpoint(run.checkpoint)
        saved_state(resumed, leaves_of(self.config.model), with_ema=False)
        if resumed.step > self.config.num_train_steps:
            self._findings.add(f"The run is at step {resumed.step} already. Pass a larger --num-train-steps.")
        return resumed

    def _check_dataset(self, dataset: Dataset) -> None:
        settings = self.config.data
        if not all(data.training_prompt(settings, task) for task in dataset.tasks):
            self._findings.add(
                "Some of the dataset's frames have no task. Pass --data.default-prompt with the instruction."
            )
        if settings.val_fraction and len(dataset.metadata.episodes) == 1:
            self._findings.add("The dataset has one episode, so none can be held out. Pass --data.val-fraction 0.")
        for key in dataset.layout.cameras.values():
            with self._findings.check():
                dataset.picture(key, 0)
                dataset.picture(key, len(dataset) - 1)

    def _check_robot(self) -> None:
        robot, model, simulator = self.config.data.robot, self.config.model, self.config.algorithm.simulator
        if robot is None:
            return
        if (width := max(len(robot.state), len(robot.actions))) > model.action_dim:
            self._findings.add(
                f"The robot {robot.name} has {width} joints, and the model takes {model.action_dim}. "
                f"Pass --model.action-dim {width}."
            )
        if simulator and (simulated := sim.make(simulator).robot) != robot:
            self._findings.add(
                f"The simulator {simulator} has the robot {simulated.name}, not {robot.name}. "
                f"Pass --data.robot {simulated.name}, or --algorithm.simulator None."
            )

    def _tokenizer(self, resumed: Checkpoint | None) -> Tokenizer | None:
        tokenizer = resumed.tokenizer if resumed else data.open_tokenizer(self.config.model, fetch=self._fetch)
        if tokenizer and tokenizer.vocab_size > (limit := Architecture.from_config(self.config.model).vocab_size):
            self._findings.add(
                f"The tokenizer has {tokenizer.vocab_size} tokens, and the model {limit}. Pass --model.tokenizer with "
                f"PaliGemma's."
            )
        return tokenizer

    def _statistics(self, dataset: Dataset | None, resumed: Checkpoint | None) -> tuple[NormStats, Path] | None:
        file: Path | None
        if resumed:
            file = resumed.stats_file()
        elif self.config.data.assets.assets_dir:
            file = statistics.borrowed_file(self.config.data, fetch=self._fetch)
        elif dataset and not self._findings.problems:
            file = statistics.own_file(self.config, dataset, compute_missing=self._fetch)
        else:
            file = None
        return (statistics.read_fitting(file, self.config), file) if file else None


def warn_of_surprises(ingredients: Ingredients) -> None:
    """Say what is allowed, but is more often an accident than a plan."""
    config, dataset = ingredients.config, ingredients.dataset
    if ingredients.resumed and ingredients.resumed.config:
        for change in changes(registry.flatten(ingredients.resumed.config), registry.flatten(config)):
            if change.affects_results and change.path != "num_train_steps":
                log.warning(
                    "The run was started with %s=%r, and continues with %r.", change.path, change.old, change.new
                )

    stats, robot = ingredients.stats["actions"], dataset.layout.robot
    spread = (
        stats.q99 - stats.q01 if config.model.pi05 and stats.q99 is not None and stats.q01 is not None else stats.std
    )
    varies = np.ptp(dataset.actions, axis=0) > 0
    if flat := [
        joint.name for joint, width, moves in zip(robot.actions, spread, varies, strict=False) if moves and width < 1e-6
    ]:
        log.warning(
            "The statistics give the actions %s no range, yet they move: normalising multiplies them by about a "
            "million.",
            ", ".join(flat),
        )
