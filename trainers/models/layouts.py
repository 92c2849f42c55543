"""The layouts in which other projects store a model: recognising, reading and writing them."""

import abc
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainers.checkpoint.folder import TENSORS, Checkpoint, StoredArrays
from trainers.checkpoint.plain_tree import PlainTree
from trainers.checkpoint.tensor_file import Stored, write_tensors
from trainers.models.plain_weights import PlainWeights


class Wishes(NamedTuple):
    """The options of a conversion.

    Attributes:
        dtype: The type of all weights. None leaves each its own.
        stats_file: Statistics that take the place of the checkpoint's.
        asset_id: The name of the statistics. The default is the checkpoint's, or else follows the file's folders.
    """

    dtype: np.dtype | None
    stats_file: Path | None
    asset_id: str | None


class Export(NamedTuple):
    """What a conversion will write: the weights, and the other files by their path."""

    weights: PlainWeights
    files: dict[str, bytes]


class Layout(abc.ABC):
    """One way of storing a family's weights. The default is one safetensors file with a tensor for each leaf."""

    def recognises(self, names: Collection[str]) -> bool:
        """Whether a checkpoint whose arrays are stored under those names has this layout."""
        return False

    def read(self, folder: Path) -> StoredArrays:
        """A folder of safetensors in this layout, seen as the family's leaves."""
        return PlainTree(folder)

    @abc.abstractmethod
    def export(self, checkpoint: Checkpoint, wishes: Wishes) -> Export:
        """Check that a checkpoint of the family can be written in this layout. No weight is read yet."""

    def write(self, folder: Path, weights: PlainWeights) -> None:
        """Write the weights into `folder`, one tensor at a time."""
        tensors = {leaf.name: Stored(leaf.shape, weights.dtype(leaf)) for leaf in weights.leaves}
        values = ((leaf.name, 0, next(weights.slices(leaf))) for leaf in weights.leaves)
        write_tensors(folder / TENSORS, tensors, values, {"format": "pt"})
