"""The interface that an algorithm implements, and what its preflight hands to its training."""

import abc
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from registry.diff import Change
from registry.schema import TrainConfig
from robots.errors import Findings
from trainers.backends.interface import Group
from trainers.backends.placement import Placement
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.manifest import Facts, StoredShape, stored
from trainers.checkpoint.state import Attachments, saved_state
from trainers.core.leaves import Source, paced_source
from trainers.core.pointers import instance_of
from trainers.core.search import Search
from trainers.data import statistics
from trainers.data.statistics import Statistics
from trainers.models.interface import ModelSpec, PolicySpec
from trainers.runs.interface import Training
from trainers.system.assets import pins

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Ingredients:
    """Everything that a run starts from, as preflight has found it.

    It is free of any framework, and is pickled for Ray. An algorithm may subclass it.

    Attributes:
        config: The config, with what was read from the data filled in.
        fingerprint: A hash of the content of the data, or of a simulator's tasks.
        datasets: The files or folders that the data is read from.
        changes: How the config and the data differ from those of the run that is resumed.
        damaged: The run's checkpoints after `resumed`, which could not be loaded.
    """

    config: TrainConfig
    model: ModelSpec
    resumed: Checkpoint | None
    fingerprint: str
    datasets: Sequence[Path] = ()
    changes: Sequence[Change] = ()
    damaged: Sequence[Path] = ()

    @property
    def first_step(self) -> int:
        """The number of steps that are done already: 0 for a new run."""
        return self.resumed.step if self.resumed else 0

    @property
    def earlier(self) -> Facts:
        """What the run that is resumed has recorded, with its `progress`. Empty for a new run."""
        return self.resumed.facts if self.resumed else {}

    @property
    def folders(self) -> list[Path]:
        """The folders that every worker must be able to read."""
        start = self.model.start
        return [path for path in (self.resumed.folder if self.resumed else None, start.path if start else None) if path]

    def identify(self) -> dict[str, Any]:
        """The `weights`, `datasets` and `data` entries of `provenance.json`."""
        return {
            "weights": self.model.start.identify(self.config.weight_loader) if self.model.start else {},
            "datasets": list(map(str, self.datasets)),
            "data": {"fingerprint": self.fingerprint, "revisions": list(map(pins.revision_of, self.datasets))},
        }

    def starting_state(self) -> Mapping[Group, Source]:
        """The state that the served learner starts from."""
        if self.resumed:
            log.info("Resuming from %s.", self.resumed.folder)
            state = saved_state(self.resumed, self.model.leaves, with_ema=self.config.ema_decay is not None)
        else:
            assert self.model.start is not None
            self.model.start.report(self.model.leaves)
            state = {"params": self.model.start.source()}
        return {group: paced_source(source) for group, source in state.items()}

    def attachments(self, facts: Facts) -> Attachments:
        """What each checkpoint holds besides the arrays, with the training's own `facts`."""
        return Attachments(files=self.model.attachments, facts={"data_fingerprint": self.fingerprint, **facts})


@attrs.frozen(kw_only=True)
class PolicyIngredients(Ingredients):
    """The ingredients of a robot policy's run, which also has normalisation statistics."""

    model: PolicySpec
    statistics: Statistics

    @property
    def folders(self) -> list[Path]:
        return [*super().folders, *self.datasets]

    def attachments(self, facts: Facts) -> Attachments:
        asset_id, shape = statistics.asset_id(self.model.config.data), stored(StoredShape, self.model.shape)
        usual = super().attachments({"asset_id": asset_id, "batch_shape": shape, **facts})
        return attrs.evolve(usual, files={**usual.files, **self.model.statistics_files(self.statistics)})


class Description(NamedTuple):
    """What follows from a config, for `trainbook show`: as JSON values, and as lines of text by their label."""

    values: dict[str, Any]
    lines: dict[str, str]


class Algorithm(abc.ABC):
    """A way of training, such as imitation or GRPO.

    The `implementation` of an `algorithm` section points to one, or to its class.

    Each method takes the whole `TrainConfig`.
    """

    @abc.abstractmethod
    def prepare(self, search: Search, config: Any, resumed: Checkpoint | None) -> Ingredients | None:
        """Find and check everything that the run needs.

        Problems go into `search`. Returns None while something is missing.
        """

    @abc.abstractmethod
    def start(self, ingredients: Any, placement: Placement) -> Training:
        """Load the model and return the training.

        Each process of the team calls this. `ingredients` are what `prepare` has returned.
        """

    def misfits(self, config: Any, devices: int) -> Iterator[str]:
        """Yield the reasons why a step's work cannot be split over that number of `devices`."""
        return iter(())

    def prerequisites(self, config: Any) -> Sequence[TrainConfig]:
        """The runs that have yet to be finished before this one can start."""
        return ()

    def metrics(self, config: Any) -> Sequence[str] | None:
        """The names that a run may log, with `*` for any text, so that a sweep can check its own. None if unknown."""
        return None

    def describe(self, config: Any) -> Description:
        """The sizes that follow from the algorithm's settings, for `trainbook show`."""
        return Description({}, {})

    def fetch(self, config: Any, findings: Findings) -> None:  # noqa: B027
        """Download what `prepare` would besides the model and the data, for `trainbook fetch`."""


def algorithm_of(config: TrainConfig) -> Algorithm:
    """The algorithm that the config's `algorithm` section points to."""
    return instance_of(config.algorithm.implementation, Algorithm)
