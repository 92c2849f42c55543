"""Batches of NumPy arrays: their shape, and cutting and joining them by rows."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from robots.spec import SLOTS

Batch = Mapping[str, Any]
"""Stacked samples: `image` and `image_mask` (dicts by camera), `state`, `actions`, and what a model's chain adds."""

Array = Any
"""A NumPy array, or the same on a backend's device."""

Arrays = Any
"""An `Array`, or named tuples and dicts of them. The first axis of each counts the rows of a batch."""

Metrics = dict[str, float]

USUAL_PROMPT_LENGTH = 64
"""The tokens that a served model is first compiled for, where its checkpoint does not say."""


@attrs.frozen
class BatchShape:
    """The part of a batch that is computed. One shape means one compilation.

    Attributes:
        cameras: The slots that have pictures.
        prompt_length: Room for the prompt's tokens. 0 for a model that reads no prompt.
        action_tokens: Room for the actions of a model that writes them as tokens.
    """

    cameras: tuple[str, ...]
    prompt_length: int
    action_horizon: int
    action_tokens: int = 0

    @classmethod
    def covering(cls, batch: Batch, action_horizon: int) -> "BatchShape":
        """The smallest shape that holds all cameras and prompt tokens of a tokenised `batch`."""
        masks = batch.get("image_mask", {})
        cameras = [slot for slot in SLOTS if slot in batch["image"]]
        cameras += [name for name in batch["image"] if name not in SLOTS]
        used = np.flatnonzero(np.any(batch["tokenized_prompt_mask"], axis=0))
        return cls(
            cameras=tuple(name for name in cameras if np.any(masks.get(name, True))),
            prompt_length=padded_length(int(used.max(initial=0)) + 1),
            action_horizon=action_horizon,
        )


def padded_length(num_tokens: int) -> int:
    """Round up to a multiple of 8, which attention and matrix kernels want."""
    return -(-num_tokens // 8) * 8


def map_arrays(function: Callable[..., Any], first: Arrays, *others: Arrays) -> Arrays:
    """Apply `function` to the arrays that stand at the same place in each argument. None stays None."""
    if isinstance(first, Mapping):
        return {key: map_arrays(function, first[key], *(other[key] for other in others)) for key in first}
    if isinstance(first, tuple):
        fields = (map_arrays(function, *parts) for parts in zip(first, *others, strict=True))
        return getattr(first, "_make", tuple)(fields)
    return None if first is None else function(first, *others)


def stack(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Stack samples into one batch."""
    return map_arrays(lambda *values: np.stack(values), *samples)


def join(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate batches into one."""
    return map_arrays(lambda *arrays: np.concatenate(arrays), *parts)


def split(batch: Arrays, size: int | Sequence[int]) -> list[Arrays]:
    """Split a batch into micro-batches of `size` rows, or of each one's own size. They are views."""
    lengths: list[int] = []
    map_arrays(lambda array: lengths.append(len(array)), batch)
    bounds = (
        [0, *itertools.accumulate(size)] if isinstance(size, Sequence) else [*range(0, lengths[0], size), lengths[0]]
    )
    assert bounds[-1] == lengths[0]
    return [map_arrays(operator.itemgetter(slice(*own)), batch) for own in itertools.pairwise(bounds)]


def copy_of_row(batch: Arrays, row: int) -> Arrays:
    """Copy one row as a batch of its own, which keeps none of the other rows in memory."""
    return map_arrays(lambda array: array[row : row + 1].copy(), batch)
