"""Finds everything that a run needs, and every reason why it could not start, before anything is changed.

The checks run first on what is on this machine, without a framework. If something is not, and they found nothing
wrong, they run again and fetch it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import attrs

from registry.diff import Change
from registry.schema import TrainConfig
from robots.datasets import Mixture
from robots.errors import Findings
from robots.tokenizers import Tokenizer
from trainers import backend as backends
from trainers import checks, resuming, starting_weights, statistics
from trainers.chain import check_transforms, open_tokenizer
from trainers.checkpoint.folder import Checkpoint
from trainers.data import open_data, with_layout
from trainers.run import Run
from trainers.starting_weights import StartingWeights
from trainers.statistics import Statistics

T = TypeVar("T")


@attrs.frozen(kw_only=True)
class Ingredients:
    """All that a run starts from. `config` has what was read from the dataset filled in."""

    config: TrainConfig
    data: Mixture
    tokenizer: Tokenizer
    statistics: Statistics
    start: StartingWeights | Checkpoint
    changes: Sequence[Change]  # from the run that is resumed
    damaged: Sequence[Path]  # the run's checkpoints after `start`

    @property
    def resumed(self) -> Checkpoint | None:
        return self.start if isinstance(self.start, Checkpoint) else None

    @property
    def folders(self) -> list[Path]:
        """Those that are read while the run loads and trains."""
        checkpoint = self.start if isinstance(self.start, Checkpoint) else self.start.checkpoint
        roots = [dataset.metadata.root for dataset in self.data.datasets]
        return [*roots, checkpoint.params_folder.absolute()] if checkpoint else roots

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else 0


class Preflight:
    """One pass of the checks. It raises all that it finds as one `UserError`.

    Args:
        data: The config's data, if an earlier pass has opened and checked it.
        damaged: Checkpoints of the run that have failed to load.

    Attributes:
        pending: What could not be checked, because it has yet to be downloaded or computed.
        ingredients: None while anything is pending.
    """

    def __init__(
        self, config: TrainConfig, *, fetch: bool, data: Mixture | None = None, damaged: Sequence[Path] = ()
    ) -> None:
        self.pending: list[str] = []
        self._fetch = fetch
        self._findings = findings = Findings()

        if config.resume_or_start and (config.exp_name or config.run_dir):
            config = attrs.evolve(config, resume=Run.of(config).exists)
        findings.problems += checks.settings(config)
        with findings.check():
            findings.problems += checks.devices(config)
        with findings.check():
            backends.require(config.backend)
        with findings.check():
            check_transforms(config.data)
        resumed = None
        with findings.check():
            resumed, damaged = self._check_run_folder(config, damaged)

        self.data = data = data or self._find(
            "the dataset", lambda: open_data(config, findings, fetch=fetch), config.data.repo_id
        )
        config = with_layout(config, data) if data else config
        tokenizer = (
            resumed.tokenizer
            if resumed
            else self._find("the tokenizer", lambda: open_tokenizer(config.model, fetch=fetch), config.model.tokenizer)
        )
        findings.problems += checks.robot_and_model(config)
        with findings.check():
            findings.problems += checks.episodes_and_prompts(config, data, tokenizer) if data else ()
        changes = []
        if resumed and data:
            with findings.check():
                changes = resuming.check_changes(resumed, config, data)
        findings.problems += checks.host_memory(config, data)
        stats = self._find("the statistics", lambda: self._statistics(config, resumed), config.data.assets.assets_dir)
        if fetch:
            findings.raise_if_any()  # before the largest download
        start = resumed or self._find(
            "the weights", lambda: starting_weights.find(config, fetch=fetch), config.weight_loader.params_path
        )
        findings.raise_if_any()

        self.ingredients = None
        if data and tokenizer and stats and start:
            self.ingredients = Ingredients(
                config=config,
                data=data,
                tokenizer=tokenizer,
                statistics=stats,
                start=start,
                changes=changes,
                damaged=damaged,
            )

    def _find(self, what: str, find: Callable[[], T | None], source: str | None) -> T | None:
        if checks.PLACEHOLDER.search(source or ""):  # reported already
            return None
        with self._findings.check():
            if (found := find()) is None:
                self.pending.append(what)
            return found
        return None

    def _check_run_folder(self, config: TrainConfig, damaged: Sequence[Path]) -> tuple[Checkpoint | None, list[Path]]:
        run = Run.of(config)
        self._findings.problems += checks.disk(config, run)
        run.locked().check_free()
        run.check_may_start(config)
        return resuming.find_checkpoint(run, config, damaged)

    def _statistics(self, config: TrainConfig, resumed: Checkpoint | None) -> Statistics | None:
        usable = self.data if not self._findings.problems else None
        if resumed:
            return statistics.read_fitting(resumed.stats_file(), config)
        if not statistics.is_borrowed(config.data):
            return statistics.own(config, usable, compute_missing=self._fetch) if usable else None
        if (file := statistics.borrowed_file(config, fetch=self._fetch)) is None:
            return None
        found = statistics.read_fitting(file, config)
        if usable:
            statistics.compare_with_data(found, config, usable)
        return found
