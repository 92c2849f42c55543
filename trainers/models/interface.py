"""The interface that a family of models implements, and what an algorithm may ask of one of its models."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np

from registry.schema import ModelConfig, RobotConfig, TrainConfig
from robots import norm_stats
from robots.errors import Findings
from robots.norm_stats import NormStats
from robots.tokenizers import Tokenizer
from robots.transforms import Chain, Sample
from trainers.backends.interface import Blueprint, Device, Network, RunOptions
from trainers.checkpoint.folder import Checkpoint
from trainers.core.batch import Arrays, Batch, BatchShape
from trainers.core.leaves import Leaf
from trainers.core.pointers import instance_of
from trainers.core.search import Search
from trainers.data import statistics
from trainers.data.interface import DataSpec
from trainers.data.statistics import Statistics
from trainers.models import stored_statistics
from trainers.models.layouts import Layout
from trainers.models.starting_weights import Start


@attrs.frozen(kw_only=True, slots=False)
class ModelSpec(abc.ABC):
    """The description of one model, free of any framework. It can be pickled.

    Attributes:
        start: The weights that a new run starts from. None for a run that is resumed, and outside of training.
    """

    config: TrainConfig
    start: Start | None = None

    @property
    @abc.abstractmethod
    def leaves(self) -> Sequence[Leaf]:
        """The table of the model's weights and buffers."""

    @property
    def attachments(self) -> dict[str, bytes]:
        """The tokenizer and other files that serving needs, by their path in a checkpoint."""
        return {}

    @abc.abstractmethod
    def blueprint(self, options: RunOptions) -> Blueprint:
        """The blueprint from which a backend builds, holds and runs the model."""


@attrs.frozen(kw_only=True, slots=False)
class PolicySpec(ModelSpec):
    """The spec of a model that can `act`: it answers a robot's state and pictures with a chunk of actions.

    Attributes:
        shape: The cameras that the model sees, and the room that its batches have for tokens.
        tokenizer: The text tokenizer. None for a model that reads no prompt, and where none has been opened.
        runs_whole_chunks: Whether an evaluation carries out all of a chunk, whatever is usual in its simulator.
        follows_guides: Whether `predict` heeds a batch's `guide`: the `actions` that each robot has left, after the
            chain, how many of them are `remaining`, and the `delay`.
        smaller_model: What to train instead on a device that is too small.
    """

    config: RobotConfig
    shape: BatchShape
    tokenizer: Tokenizer | None = None

    runs_whole_chunks: ClassVar[bool] = False
    follows_guides: ClassVar[bool] = False
    smaller_model: ClassVar[str] = "a smaller model"

    @property
    @abc.abstractmethod
    def picture_size(self) -> int | None:
        """The side of the square into which the model's chain fits pictures. None if they keep their size."""

    @property
    @abc.abstractmethod
    def noise_shape(self) -> tuple[int, int]:
        """The shape of the standard normal numbers that `predict` takes for each row."""

    @property
    def backends(self) -> Sequence[str]:
        """The frameworks that can run these weights."""
        return self.config.model.backends

    @property
    def longest_sequence(self) -> int:
        """The most tokens that a sample has in any layer, which tells how many samples keep a device busy."""
        return 1

    @property
    def max_delay(self) -> int | None:
        """The longest prefix of actions that the model was trained to continue. None if it was trained without."""
        return None

    def picture_shape(self, slot: str) -> tuple[int, int] | None:
        """The height and width to which a camera's pictures may be fitted beforehand. None if they must not."""
        return (side, side) if (side := self.picture_size) else None

    def has_usual_shape(self, sample: Sample) -> bool:
        """Whether the sample fits the shape that `warm_up` runs for several rows."""
        return True

    @abc.abstractmethod
    def chain(self, stats: NormStats) -> Chain:
        """The transforms from a sample in the robot's action space to the model's input, and back."""

    @abc.abstractmethod
    def predict(self, network: Network, batch: Batch, noise: np.ndarray | None, **options: Any) -> Batch:
        """The model's output for stacked samples, as the inverse of its chain takes it.

        If `noise` is None, new noise is drawn.

        `options` come from the algorithm that trained it. A model ignores those that it does not know.
        """

    @abc.abstractmethod
    def warm_up(self, network: Network, **options: Any) -> None:
        """Call `predict` in each shape that the model uses, so that no request waits for a compiler.

        Among the `options`, `rows` is the size of the batch, and `guided` whether it has a guide.
        """

    @abc.abstractmethod
    def loaded(self, network: Network) -> Any:
        """Wrap a network as the object that `load_model` returns. It has the attributes `spec` and `network`."""

    def step_bytes(self, rows: int, device: Device | None, *, recompute: bool) -> int | None:
        """The bytes of device memory for a training step on `rows` samples at once.

        None if the model has no estimate.
        """
        return None

    def token_counts(self) -> dict[str, int]:
        """The most tokens that a sample has, by what they stand for. Empty for a model without tokens."""
        return {}

    def tokenizer_for(self, checkpoint: Checkpoint) -> Tokenizer | None:
        """The tokenizer with which a checkpoint of this model is served. It is downloaded if need be."""
        return None

    def statistics_in(self, checkpoint: Checkpoint, file: Path | None = None) -> Statistics:
        """The statistics in `file`, or that the config names, or else the only ones that the checkpoint has."""
        return stored_statistics.of_checkpoint(checkpoint, self.config, file)

    def starting_statistics(self, *, fetch: bool) -> Statistics | None:
        """The statistics of a run without a recording: the starting weights', unless the config names others."""
        return stored_statistics.of_start(self.start.checkpoint if self.start else None, self.config, fetch=fetch)

    def statistics_files(self, stats: Statistics) -> dict[str, bytes]:
        """The content of the statistics' files, by their path in a checkpoint."""
        return {f"assets/{statistics.asset_id(self.config.data)}/{norm_stats.FILE_NAME}": stats.content}


class ImitatingSpec(PolicySpec):
    """The spec of a policy that can `imitate`. Its module has `loss(batch)`, with a value or several for each row."""

    shares_prefix: ClassVar[bool] = False

    def with_noise(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """The sample with the random numbers that its loss needs.

        They are drawn in NumPy, so that they are the same on any backend.
        """
        return sample

    def with_draws(self, sample: Sample, rng: np.random.Generator, count: int) -> Sample:
        """The sample with `count` draws of those numbers in place of one. Only a model that `shares_prefix` has it."""
        raise NotImplementedError

    @abc.abstractmethod
    def collate(self, batch: Batch) -> Arrays:
        """Turn stacked samples into the batch that the module's `loss` takes."""


class Attempts(NamedTuple):
    """The actions that an exploring policy has drawn for B rows. Of each chunk, C actions of D numbers are carried out.

    Attributes:
        actions: The normalised actions, [B, T, A].
        decisions: What the policy saw and did: all that its module's `log_probs` needs to score that again.
        log_probs: The log-probability of each number that is carried out, float32 [B, C, D].
        features: For an algorithm that `has_critic`, what the model has made of each observation, [B, `feature_width`].
    """

    actions: np.ndarray
    decisions: Arrays
    log_probs: np.ndarray
    features: np.ndarray | None = None


class ExploringSpec(PolicySpec):
    """The spec of a policy that can `explore`. Its module has `log_probs(decisions)`."""

    @property
    def feature_width(self) -> int | None:
        """The width of the features that a critic may read. None if the model gives none."""
        return None

    @abc.abstractmethod
    def explore(
        self, network: Network, batch: Batch, generators: Sequence[np.random.Generator], settings: Any
    ) -> Attempts:
        """Draw a chunk for each row from that row's generator. `settings` is the config's `algorithm` section."""


class Family(abc.ABC):
    """Finds, checks and restores one family of models.

    The `implementation` of a `model` section points to one, or to its class.

    Attributes:
        title: The family's name in messages. It finishes the sentence "the checkpoint is ...".
        layouts: The layouts that its checkpoints can have besides our own, by their name for `convert --to`.
    """

    title: ClassVar[str]
    layouts: ClassVar[Mapping[str, Layout]] = {}

    def outline(self, config: Any) -> PolicySpec | None:
        """The policy's spec as far as the config alone tells, in its largest shape.

        None if the config does not tell even the leaves.
        """
        return None

    @abc.abstractmethod
    def prepare(
        self, search: Search, config: Any, data: DataSpec | None, resumed: Checkpoint | None
    ) -> ModelSpec | None:
        """Find and check everything that training the model needs, and return its spec. Problems go into `search`.

        Args:
            data: None for a model that reads no episodes, and while they cannot be opened. The rest is still checked.

        Returns:
            None while something is missing.
        """

    @abc.abstractmethod
    def restore(self, checkpoint: Checkpoint, config: Any | None) -> ModelSpec:
        """The spec of the model in a checkpoint, which must be whole and fit `config` if one is given.

        Nothing is downloaded.
        """

    def entry_in(self, checkpoint: Checkpoint) -> TrainConfig | None:
        """The config of a checkpoint that another tool wrote, if its own files tell enough to serve it."""
        return None

    def fetch(self, config: Any, findings: Findings) -> None:  # noqa: B027
        """Download what `prepare` would download, for `trainbook fetch`."""


def family_of(model: ModelConfig | type[ModelConfig]) -> Family:
    """The family that a `model` section points to."""
    return instance_of(model.implementation, Family)
