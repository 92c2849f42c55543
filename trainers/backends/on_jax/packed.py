"""Several arrays as one buffer, since each copy to a GPU has a fixed cost."""

import dataclasses
from typing import Any

import jax
import numpy as np

from trainers.core.batch import Array, Arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """An argument of a compiled function, which has it `opened`."""

    buffer: Array
    tree: Any = dataclasses.field(metadata={"static": True})
    forms: tuple[tuple[tuple[int, ...], np.dtype, int], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Arrays) -> "Packed":
        leaves, tree = jax.tree.flatten(arrays)
        leaves = [np.asarray(own, jax.dtypes.canonicalize_dtype(own.dtype)) for own in leaves]
        buffer = np.concatenate([own.ravel().view(np.uint8) for own in leaves])
        return cls(buffer, tree, tuple((own.shape, own.dtype, own.nbytes) for own in leaves))

    def opened(self) -> Arrays:
        pieces = jax.lax.split(self.buffer, [size for *_, size in self.forms])
        return self.tree.unflatten(
            own.view(dtype).reshape(shape) for own, (shape, dtype, _) in zip(pieces, self.forms, strict=True)
        )
