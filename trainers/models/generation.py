"""What a model that can `generate` offers to an algorithm, and the arrays that pass between the two."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from registry.schema import GRPO
from trainers.backends.interface import Blueprint, Device, Learner
from trainers.backends.placement import Placement
from trainers.core.batch import Array
from trainers.core.sharding import Mesh
from trainers.data.interface import Prompt
from trainers.models.interface import ModelSpec

MOST_SLOTS = 1024


class TextTokenizer(Protocol):
    """Turns prompts into tokens, and responses into text."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_ids(self) -> Sequence[int]: ...

    @property
    def files(self) -> Mapping[str, bytes]:
        """The tokenizer's files, which a checkpoint has to carry, by name."""

    def encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """The token ids of each prompt. A chat goes through the model's template."""

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        """The text of each response, without special tokens."""


class Packed(NamedTuple):
    """Sequences end to end, without padding: T tokens, of which R predict a response's token.

    Only attention sees them as rows, of `grid`'s shape.
    """

    tokens: Array  # int64 [T]
    positions: Array  # int64 [T]
    places: Array  # int64 [T]: where each is in the flattened grid
    grid: Array  # bool [sequences, longest]
    predictors: Array  # int64 [R]
    targets: Array  # int64 [R]

    @classmethod
    def of(cls, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Packed":
        """Pack prompts with their responses. Nothing is predicted from a response's last token, so it is left out."""
        sequences = [np.concatenate([prompt, response[:-1]]) for prompt, response in pairs]
        lengths = np.array([len(sequence) for sequence in sequences])
        grid = np.arange(lengths.max()) < lengths[:, None]
        ends = np.cumsum(lengths)
        return cls(
            tokens=np.concatenate(sequences).astype(np.int64),
            positions=np.nonzero(grid)[1].copy(),
            places=np.flatnonzero(grid),
            grid=grid,
            predictors=np.concatenate(
                [np.arange(end - len(pair[1]), end) for end, pair in zip(ends, pairs, strict=True)]
            ),
            targets=np.concatenate([response for _, response in pairs]).astype(np.int64),
        )


class Completion(NamedTuple):
    """One sampled response. `tokens` include the end token, unless the response was cut off."""

    tokens: np.ndarray
    log_probs: np.ndarray


@attrs.frozen(kw_only=True)
class Sampling:
    """The settings of a sampler.

    Attributes:
        temperature: 0 is greedy.
        slots: The most responses in progress at once, which is at least a group.
        cache_tokens: The most tokens that the cache may hold. None lets every slot reach its full length.
    """

    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    max_tokens: int
    min_tokens: int = 0
    end_ids: Sequence[int]
    slots: int
    cache_tokens: int | None = None


class Sampler(Protocol):
    """Writes responses with the weights of a learner."""

    def sample(
        self, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling, go_on: Callable[[], bool]
    ) -> list[list[Completion]] | None:
        """Sample a group of responses to each prompt, with the learner's present weights.

        All processes call it together.

        Args:
            keys: uint32 [prompts, group]. A response's randomness depends on its key alone.
            go_on: Is asked now and then. If it says no, the result is None.
        """

    def close(self) -> None:
        """End what the sampler has started."""


class Reference(Protocol):
    """Scores responses with the weights that a run started from, for the KL term."""

    def log_probs(self, batches: Sequence[Packed], temperature: float) -> list[np.ndarray]:
        """For each batch, the log-probability of each of its targets."""


@attrs.frozen
class Plan:
    """How sampling and updating share a device. The sampler's cache holds at most `cache_tokens` tokens."""

    micro_batch_tokens: int
    recompute: bool
    cache_tokens: int


@attrs.frozen(kw_only=True, slots=False)
class GeneratingSpec(ModelSpec):
    """The spec of a model that can `generate`.

    For a `Packed` batch, its module has two methods that take a `temperature`.

    `scores` gives the log-probability of each target and the entropy where it is predicted, and `log_probs` the first.

    Attributes:
        tokenizer: None while it has yet to be fetched.
        max_length: The tokens of the longest prompt with its response. The algorithm fills it in.
        is_served: Whether the model only samples, and so needs no optimizer.
    """

    tokenizer: TextTokenizer | None = None
    max_length: int = 0
    is_served: bool = False

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """The name of the architecture."""

    @property
    @abc.abstractmethod
    def start_digest(self) -> str | None:
        """A hash of the starting weights, which does not depend on where they are stored. None without a `start`."""

    @abc.abstractmethod
    def plan(self, device: Device, mesh: Mesh | None, settings: GRPO) -> Plan:
        """Plan what fits on the device. It raises `UserError` if not even one group does."""

    @abc.abstractmethod
    def sampler(self, learner: Learner, placement: Placement) -> Sampler:
        """A sampler that writes responses with the learner's present weights."""

    @abc.abstractmethod
    def reference(self, blueprint: Blueprint) -> Reference:
        """Load the starting weights a second time, for the KL term."""
