"""What a backend supplies to train a language model, and the arrays that it is given."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from registry.schema import GRPO, AdamW, CausalLM
from registry.schema.model import CompileMode, Precision
from trainers.backends.interface import Group, Pending, State
from trainers.core.leaves import Leaf, Source
from trainers.core.sharding import Mesh
from trainers.models.causal_lm.architecture import Architecture, leaf_table
from trainers.models.pi0.inputs import Array


@attrs.frozen(kw_only=True)
class LanguageBlueprint:
    """A model, and how to run it. `max_length` is that of the longest prompt with its response."""

    architecture: Architecture
    model: CausalLM
    max_length: int
    recompute: bool = False
    deterministic: bool = False
    mesh: Mesh | None = None

    @property
    def leaves(self) -> list[Leaf]:
        return leaf_table(self.architecture, self.model)

    @property
    def dtype(self) -> Precision:
        return self.model.dtype

    @property
    def compile_mode(self) -> CompileMode | None:
        return self.model.pytorch_compile_mode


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
        """From prompts with their responses. Nothing is predicted from a response's last token, so it is left out."""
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


class Targets(NamedTuple):
    """Float32 [R] each. A token of weight 0 counts in nothing. Old log-probs of None are the model's as it is."""

    advantage: Array
    weight: Array
    sampled_log_prob: Array
    old_log_prob: Array | None
    reference_log_prob: Array | None


STATISTICS = ("clip_fraction", "dual_clip_fraction", "approx_kl", "kl", "entropy", "sampler_gap")
"""What `accumulate` sums over tokens, after the loss and their count."""


class Completion(NamedTuple):
    """`tokens` include the end token, unless the response was cut off."""

    tokens: np.ndarray
    log_probs: np.ndarray


@attrs.frozen(kw_only=True)
class Sampling:
    """A temperature of 0 is greedy. `slots` is the most responses in progress at once, and at least a group."""

    temperature: float
    max_tokens: int
    min_tokens: int = 0
    end_ids: Sequence[int]
    slots: int


class Sampler(Protocol):
    def sample(
        self, prompts: Sequence[np.ndarray], keys: np.ndarray, settings: Sampling, go_on: Callable[[], bool]
    ) -> list[list[Completion]] | None:
        """A group of responses to each prompt, from the learner's present weights. All of a team call it together.

        Args:
            keys: uint32 [prompts, group]. A response's randomness depends on its key alone.
            go_on: Is asked now and then. If it says no, the result is None.
        """


class LanguageLearner(State, Protocol):
    @property
    def sampler(self) -> Sampler: ...

    def log_probs(self, batch: Packed) -> np.ndarray:
        """Float32 [R], at the algorithm's temperature."""

    def reference_log_probs(self, batches: Sequence[Packed]) -> list[np.ndarray]: ...

    def accumulate(self, batch: Packed, targets: Targets) -> Pending:
        """Add the gradient of the weighted loss to the sum over the team. Gives it, the count, and `STATISTICS`."""


class LanguageBackend(Protocol):
    def learner(
        self,
        blueprint: LanguageBlueprint,
        optimizer: AdamW,
        algorithm: GRPO,
        state: Mapping[Group, Source],
        updates: int,
        reference: Source | None,
    ) -> LanguageLearner: ...


def load() -> LanguageBackend:
    return importlib.import_module("trainers.models.causal_lm.on_torch")
