"""Where each leaf lies in the two Torch layouts. Reading and writing both go by this one table."""

import math
import re
from typing import Literal, NamedTuple

import numpy as np

from trainers.core.leaves import Leaf

TorchLayout = Literal["openpi-torch", "rlinf"]

_BOTH = "paligemma_with_expert."
_VISION = f"{_BOTH}paligemma.model.vision_tower.vision_model."
_GEMMAS = (f"{_BOTH}paligemma.model.language_model.", f"{_BOTH}gemma_expert.model.")

EMBEDDING = f"{_BOTH}paligemma.lm_head.weight"
TIED_EMBEDDING = f"{_GEMMAS[0]}embed_tokens.weight"
UNUSED_HEAD = f"{_BOTH}gemma_expert.lm_head.weight"


class Form(NamedTuple):
    """How an array becomes a Torch tensor.

    Its axes are put in `order`. The first `rows` of them then become one axis, and the rest another.
    """

    order: tuple[int, ...] | None = None
    rows: int | None = None

    def shape(self, array_shape: tuple[int, ...]) -> tuple[int, ...]:
        turned = self._turned(array_shape)
        if self.rows is None:
            return turned
        return (math.prod(turned[: self.rows]), *([math.prod(turned[self.rows :])] if turned[self.rows :] else []))

    def to_tensor(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.order or range(array.ndim)).reshape(self.shape(array.shape))

    def to_array(self, tensor: np.ndarray, array_shape: tuple[int, ...]) -> np.ndarray:
        turned = tensor.reshape(self._turned(array_shape))
        return turned.transpose(np.argsort(self.order)) if self.order else turned

    def _turned(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.order) if self.order else shape


class Place(NamedTuple):
    """The tensor, or one of its equal `parts`, that stores a slice or one `entry` of the slice's first axis."""

    tensor: str
    form: Form = Form()
    entry: int | None = None
    part: int = 0
    parts: int = 1

    def array_shape(self, leaf: Leaf) -> tuple[int, ...]:
        return leaf.slice_shape if self.entry is None else leaf.slice_shape[1:]

    def tensor_shape(self, leaf: Leaf) -> tuple[int, ...]:
        rows, *rest = self.form.shape(self.array_shape(leaf))
        return (rows * self.parts, *rest)


_TRANSPOSED = Form((1, 0))
_FROM_HEADS = Form((2, 0, 1), rows=1)  # [heads, head size, width]
_TO_HEADS = Form((0, 2, 1), rows=2)  # [heads, width, head size]


def places(leaf: Leaf, layer: int | None, layout: TorchLayout) -> list[Place]:
    """The places that hold one slice of a leaf in a Torch layout, in the order of their `entry`."""
    old = layout == "openpi-torch"
    if (name := leaf.name.removeprefix("PaliGemma/img/")) != leaf.name:
        return [_vision(name, layer, old=old)]
    if (name := leaf.name.removeprefix("PaliGemma/llm/")) != leaf.name:
        return _gemma(name.removeprefix("layers/"), layer, old=old)
    module, kind = name.split("/")
    return [_module(module, kind)]


def _module(module: str, kind: str, kernel: Form = _TRANSPOSED) -> Place:
    return Place(f"{module}.{'bias' if kind == 'bias' else 'weight'}", kernel if kind == "kernel" else Form())


def _vision(name: str, layer: int | None, *, old: bool) -> Place:
    if name == "pos_embedding":
        return (
            Place(f"{_VISION}embeddings.position_embedding.weight", Form(rows=2)) if old else Place("img.pos_embedding")
        )
    module, kind = name.split("/")[-2:]
    block = f"{_VISION if old else 'img.'}encoder.layers.{layer}."
    if module in (projections := ("query", "key", "value")):
        form, suffix = (Form((1, 2, 0), rows=2), "weight") if kind == "kernel" else (Form(rows=2), "bias")
        if old:
            return Place(f"{block}self_attn.{module[0]}_proj.{suffix}", form)
        return Place(f"{block}attn.in_proj_{suffix}", form, part=projections.index(module), parts=3)
    names = {
        "embedding": (f"{_VISION}embeddings.patch_embedding", "img.stem"),
        "LayerNorm_0": (f"{block}layer_norm1", f"{block}norm1"),
        "LayerNorm_1": (f"{block}layer_norm2", f"{block}norm2"),
        "out": (f"{block}self_attn.out_proj", f"{block}attn.out_proj"),
        "Dense_0": (f"{block}mlp.fc1",) * 2,
        "Dense_1": (f"{block}mlp.fc2",) * 2,
        "encoder_norm": (f"{_VISION}post_layernorm", "img.encoder.norm"),
        "head": (f"{_BOTH}paligemma.model.multi_modal_projector.linear", "img.head"),
    }
    kernel = {"embedding": Form((3, 2, 0, 1)), "out": _FROM_HEADS}.get(module, _TRANSPOSED)
    return _module(names[module][not old], kind, kernel)


def _gemma(name: str, layer: int | None, *, old: bool) -> list[Place]:
    if name == "embedder/input_embedding":
        return [Place(EMBEDDING if old else "llm.embedder.embedding.weight")]
    name, expert = re.subn(r"_1(?=/)", "", name)
    block = f"{_GEMMAS[expert]}layers.{layer}." if old else f"llm.layers.{layer}."

    def attention(letter: str, form: Form, index: int | None = None) -> Place:
        module = f"self_attn.{letter}_proj" if old else f"attn.{letter}_proj.{expert}"
        return Place(f"{block}{module}.weight", form, index)

    match name.split("/"):
        case ["attn", "q_einsum", _]:
            return [attention("q", _TO_HEADS)]
        case ["attn", "kv_einsum", _]:
            return [attention(letter, _TO_HEADS, index) for index, letter in enumerate("kv")]
        case ["attn", "attn_vec_einsum", _]:
            return [attention("o", _FROM_HEADS)]
        case ["mlp", "gating_einsum"] if old:
            return [Place(f"{block}mlp.{half}_proj.weight", _TRANSPOSED, i) for i, half in enumerate(("gate", "up"))]
        case ["mlp", "linear"] if old:
            return [Place(f"{block}mlp.down_proj.weight", _TRANSPOSED)]
        case ["mlp", weight]:
            return [Place(f"{block}mlps.{expert}.w_{weight.removesuffix('_einsum')}")]
    norm, *_, kind = name.split("/")
    module = {
        "pre_attention_norm": (f"{block}input_layernorm", f"{block}pre_attention_norms.{expert}"),
        "pre_ffw_norm": (f"{block}post_attention_layernorm", f"{block}pre_ffw_norms.{expert}"),
        "final_norm": (f"{_GEMMAS[expert]}norm", f"llm.final_norms.{expert}"),
    }[norm][not old]
    if kind == "scale":
        return [Place(f"{module}.{'weight' if old else 'scale'}")]
    return [_module(f"{module}.{'dense' if old else 'ada_modulation'}", kind)]
