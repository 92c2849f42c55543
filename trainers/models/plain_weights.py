"""A checkpoint's served weights as a plain model: adapters merged, and in the type that is wanted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from trainers.checkpoint.folder import Checkpoint
from trainers.core.leaves import Leaf


class Adapter(NamedTuple):
    """The two factors of a LoRA adapter. `change` computes what they add to their weight."""

    a: Leaf
    b: Leaf
    change: Callable[[np.ndarray, np.ndarray], np.ndarray]


@attrs.frozen
class PlainWeights:
    """A checkpoint's weights with the adapters merged.

    Without a `wanted` type each leaf keeps its own, but a merged one is float32: bfloat16 would lose the change.
    """

    checkpoint: Checkpoint
    leaves: Sequence[Leaf]
    adapters: Mapping[str, Adapter]
    wanted: np.dtype | None

    @classmethod
    def of_transformers(
        cls, checkpoint: Checkpoint, table: Sequence[Leaf], lora_scale: float, wanted: np.dtype | None
    ) -> "PlainWeights":
        """The plain weights of a model whose leaves have transformers' names, and whose adapters have PEFT's."""
        leaves = {leaf.name: leaf for leaf in table}
        adapters = {
            f"{module}.weight": Adapter(leaves[f"{module}.lora_B.weight"], leaf, scaled_product(lora_scale))
            for name, leaf in leaves.items()
            if (module := name.removesuffix(".lora_A.weight")) != name
        }
        return cls(checkpoint, [leaf for leaf in leaves.values() if not leaf.adapter], adapters, wanted)

    def dtype(self, leaf: Leaf) -> np.dtype:
        if self.wanted is not None and not leaf.buffer:
            return self.wanted
        return (
            np.dtype(np.float32) if leaf.name in self.adapters else self.checkpoint.params.dtype(f"params/{leaf.name}")
        )

    @property
    def widest(self) -> np.dtype:
        return max(map(self.dtype, self.leaves), key=lambda dtype: dtype.itemsize)

    def slices(self, leaf: Leaf) -> Iterator[np.ndarray]:
        pieces, dtype = self.checkpoint.weights(leaf), self.dtype(leaf)
        if adapter := self.adapters.get(leaf.name):
            factors = map(self.checkpoint.weights, (adapter.a, adapter.b))
            pieces = (
                weight.astype(np.float64) + adapter.change(a, b).reshape(weight.shape)
                for weight, a, b in zip(pieces, *factors, strict=True)
            )
        return map(lambda piece: piece.astype(dtype, copy=False), pieces)  # noqa: C417  (a generator would hold one)


def scaled_product(scale: float, *, sums_b: bool = False) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """An adapter's `change`. With `sums_b`, the second factor is summed over its first axis."""

    def change(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = a.astype(np.float64), b.astype(np.float64)
        return scale * a @ (b.sum(axis=0) if sums_b else b)

    return change
