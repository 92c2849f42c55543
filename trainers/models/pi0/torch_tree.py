"""A pi0 model in a Torch layout, seen as the tree of leaves that any other checkpoint is."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from registry.schema.models.sizes import VISION_SIZES, GemmaSize, VisionSize
from robots.errors import abridged
from robots.files import read_json
from trainers.checkpoint.folder import TENSORS
from trainers.checkpoint.store import CheckpointError
from trainers.checkpoint.tensor_file import TensorFile
from trainers.core.leaves import Leaf, assemble
from trainers.models.pi0 import torch_names
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.table import leaf_table
from trainers.models.pi0.torch_names import Place, TorchLayout, places

# LeRobot's pi0.5 files may carry these from pi0, and its loader drops them too.
_LEFT_OVER = re.compile(r"state_proj\..*|.*gemma_expert\.model\..*norm\.weight")
_SHORT_VISION = re.compile(r"vision_tower\.(?!vision_model\.)")


class TorchTree:
    """Reads a pi0 model in openpi's Torch layout, LeRobot's variant of it, or RLinf's.

    The tensors' names tell the layouts apart. Every tensor must have a use.
    """

    def __init__(self, folder: Path) -> None:
        self._file = TensorFile(folder / TENSORS)
        # transformers 5.6 dropped the level `vision_model`.
        self._names = {
            _SHORT_VISION.sub("vision_tower.vision_model.", name.removeprefix("model.")): name
            for name in self._file.tensors
        }
        if embedding := self._names.pop(torch_names.TIED_EMBEDDING, None):  # LeRobot may leave the head untrained
            self._names[torch_names.EMBEDDING] = embedding
        self.layout: TorchLayout = "rlinf" if "img.stem.weight" in self._names else "openpi-torch"
        pi05 = any(name.endswith(("norm.dense.weight", "ada_modulation.weight")) for name in self._names)
        if pi05:
            self._names = {name.replace("action_time_mlp", "time_mlp"): own for name, own in self._names.items()}
        try:
            self._leaves = {f"params/{leaf.name}": leaf for leaf in leaf_table(self._architecture(pi05=pi05))}
        except (IndexError, KeyError, ValueError) as error:
            raise CheckpointError(f"{self._file.path} is not a pi0 or pi0.5 model: it lacks {error}.") from None

        expected = {
            place.tensor: place.tensor_shape(leaf)
            for leaf in self._leaves.values()
            for layer in leaf.layers
            for place in places(leaf, layer, self.layout)
        }
        self.unused = sorted(self._names.keys() - expected.keys())
        misfits = [
            f"{name} is {list(self._shape(name))}, not {list(shape)}" if name in self._names else f"{name} is missing"
            for name, shape in expected.items()
            if name not in self._names or self._shape(name) != shape
        ]
        # A value head is the critic of RLinf's PPO, and has no part in the actions.
        harmless = [
            name
            for name in self.unused
            if name == torch_names.UNUSED_HEAD
            or name.startswith("value_head.")
            or (pi05 and _LEFT_OVER.fullmatch(name))
        ]
        misfits += [f"{name} has no place in it" for name in self.unused if name not in harmless]
        if misfits:
            raise CheckpointError(f"{self._file.path} is not a whole, plain pi0 or pi0.5 model: {abridged(misfits)}.")

    @property
    def paths(self) -> list[str]:
        return list(self._leaves)

    def shape(self, path: str) -> tuple[int, ...]:
        return self._leaves[path].shape

    def dtype(self, path: str) -> np.dtype:
        leaf = self._leaves[path]
        own = (place for layer in leaf.layers for place in places(leaf, layer, self.layout))
        kinds = {self._file.tensors[self._names[place.tensor]].dtype for place in own}
        return kinds.pop() if len(kinds) == 1 else np.dtype(np.float32)

    def read(self, path: str) -> np.ndarray:
        return assemble(self._leaves[path], self.slices(path, self._leaves[path]))

    def slices(self, path: str, leaf: Leaf) -> Iterator[np.ndarray]:
        dtype = self.dtype(path)
        for layer in leaf.layers:
            yield self._slice(leaf, places(leaf, layer, self.layout), dtype)

    def _slice(self, leaf: Leaf, own: list[Place], dtype: np.dtype) -> np.ndarray:
        arrays = [
            place.form.to_array(
                self._file.read(self._names[place.tensor], place.part, place.parts), place.array_shape(leaf)
            )
            for place in own
        ]
        return np.ascontiguousarray(arrays[0] if own[0].entry is None else np.stack(arrays), dtype)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._file.tensors[self._names[name]].shape

    def _architecture(self, *, pi05: bool) -> Architecture:
        def tensor(leaf: str, layer: int = 0) -> str:
            return places(Leaf(name=leaf, slice_shape=()), layer, self.layout)[0].tensor

        def depth(leaf: str) -> int:
            return next(layer for layer in range(len(self._names) + 1) if tensor(leaf, layer) not in self._names)

        def gemma(suffix: str) -> GemmaSize:
            query, key, down = (
                f"PaliGemma/llm/layers/{name}"
                for name in (f"attn/q_einsum{suffix}/w", f"attn/kv_einsum{suffix}/w", f"mlp{suffix}/linear")
            )
            (queries, width), head_dim = (
                self._shape(tensor(query)),
                self._shape(tensor(key))[0],
            )  # there is one key head
            mlp_dim = math.prod(self._shape(tensor(down))) // width
            return GemmaSize(
                width=width, depth=depth(query), mlp_dim=mlp_dim, num_heads=queries // head_dim, head_dim=head_dim
            )

        up = "PaliGemma/img/Transformer/encoderblock/MlpBlock_0/Dense_0/kernel"
        (mlp_dim, width), patch = self._shape(tensor(up)), self._shape(tensor("PaliGemma/img/embedding/kernel"))[-1]
        return Architecture(
            pi05=pi05,
            vision=VisionSize(
                width=width, depth=depth(up), mlp_dim=mlp_dim, num_heads=self._vision_heads(width), patch=patch
            ),
            language=gemma(""),
            expert=gemma("_1"),
            image_size=patch * math.isqrt(self._shape(tensor("PaliGemma/img/pos_embedding"))[-2]),
            vocab_size=self._shape(tensor("PaliGemma/llm/embedder/input_embedding"))[0],
            action_dim=self._shape("action_in_proj.weight")[1],
        )

    def _vision_heads(self, width: int) -> int:
        """The vision tower's number of heads, which is the one size that these layouts do not show."""
        file = self._file.path.with_name("sizes.json")
        stated = read_json(file).get("vision", {}).get("num_heads") if file.is_file() else None
        if heads := stated or next((size.num_heads for size in VISION_SIZES.values() if size.width == width), None):
            return heads
        raise CheckpointError(
            f"{self._file.path} does not show how many heads its vision tower of width {width} has. Write "
            f'{{"vision": {{"num_heads": N}}}} into {file}.'
        )
