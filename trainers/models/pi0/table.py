"""The leaves of pi0, pi0.5 and pi0-FAST, under openpi's names and in its layouts."""

import math
import re
from collections.abc import Collection, Iterator

import attrs

from registry.schema.models.sizes import GemmaSize
from trainers.core.leaves import Init, Leaf
from trainers.models.pi0.architecture import Architecture
from trainers.models.pi0.projections import gemma_projections

_Entry = tuple[str, tuple[int, ...], Init]

_ZERO = Init("constant", 0.0)
_ONE = Init("constant", 1.0)
_SMALL = Init("normal", 0.01)


def leaf_table(architecture: Architecture, freeze: Collection[str] = ()) -> list[Leaf]:
    """Every leaf, sorted by name, with those of the parts in `freeze` marked as not trained."""
    leaves = [
        *_vision(architecture),
        *_gemma(architecture.language, "language_model", suffix="", adaptive=False),
        *_embedding(architecture),
    ]
    if architecture.expert:
        leaves += _gemma(architecture.expert, "action_expert", suffix="_1", adaptive=architecture.pi05)
        leaves += _leaves(_projections(architecture, architecture.expert.width), "", "projections")
    return sorted((_with_handling(leaf, freeze) for leaf in leaves), key=lambda leaf: leaf.name)


def _with_handling(leaf: Leaf, freeze: Collection[str]) -> Leaf:
    return attrs.evolve(
        leaf,
        trained=leaf.adapter or leaf.part not in freeze,
        halved=bool(leaf.num_layers) and len(leaf.slice_shape) > 1 and leaf.is_kernel,
        paired=leaf.name.endswith("/gating_einsum"),
        input_axis=-2 if re.search(r"/(q|kv)_einsum(_1)?/w$", leaf.name) else None,
    )


def _leaves(entries: Iterator[_Entry], prefix: str, part: str, num_layers: int | None = None) -> Iterator[Leaf]:
    for name, shape, init in entries:
        yield Leaf(
            name=prefix + name, slice_shape=shape, init=init, num_layers=num_layers, part=part, adapter="lora_" in name
        )


def _lecun(fan_in: int) -> Init:
    return Init("normal", fan_in**-0.5)


def _xavier(fan_in: int, fan_out: int) -> Init:
    return Init("uniform", math.sqrt(6 / (fan_in + fan_out)))


def _dense(name: str, inputs: int, outputs: int, init: Init | None = None, bias: Init = _ZERO) -> Iterator[_Entry]:
    yield f"{name}/kernel", (inputs, outputs), init or _lecun(inputs)
    yield f"{name}/bias", (outputs,), bias


def _vision(architecture: Architecture) -> Iterator[Leaf]:
    size = architecture.vision
    width, heads = size.width, (size.num_heads, size.width // size.num_heads)

    def layer_norm(name: str) -> Iterator[_Entry]:
        yield f"{name}/scale", (width,), _ONE
        yield f"{name}/bias", (width,), _ZERO

    def ends() -> Iterator[_Entry]:
        yield "embedding/kernel", (size.patch, size.patch, 3, width), _lecun(size.patch**2 * 3)
        yield "embedding/bias", (width,), _ZERO
        yield "pos_embedding", (1, architecture.tokens_per_image, width), _lecun(width)
        yield from layer_norm("Transformer/encoder_norm")
        # openpi starts this at zero. Gemma's norms then blow up tokens that are all but zero, which makes the first
        # steps of a fresh model chaotic: two runs that differ only by rounding part within twenty.
        yield from _dense("head", width, architecture.language.width)

    def block() -> Iterator[_Entry]:
        yield from layer_norm("LayerNorm_0")
        yield from layer_norm("LayerNorm_1")
        for name in ("query", "key", "value"):
            yield f"MultiHeadDotProductAttention_0/{name}/kernel", (width, *heads), _xavier(width, width)
            yield f"MultiHeadDotProductAttention_0/{name}/bias", heads, _ZERO
        yield "MultiHeadDotProductAttention_0/out/kernel", (*heads, width), _xavier(width, width)
        yield "MultiHeadDotProductAttention_0/out/bias", (width,), _ZERO
        mlp, bias = _xavier(width, size.mlp_dim), Init("normal", 1e-6)
        yield from _dense("MlpBlock_0/Dense_0", width, size.mlp_dim, mlp, bias)
        yield from _dense("MlpBlock_0/Dense_1", size.mlp_dim, width, mlp, bias)

    yield from _leaves(ends(), "PaliGemma/img/", "vision")
    yield from _leaves(block(), "PaliGemma/img/Transformer/encoderblock/", "vision", size.depth)


def _gemma(size: GemmaSize, part: str, *, suffix: str, adaptive: bool) -> Iterator[Leaf]:
    width = size.width

    def norm(name: str) -> Iterator[_Entry]:
        if adaptive:
            yield from _dense(f"{name}{suffix}/Dense_0", width, 3 * width, _ZERO)
        else:
            yield f"{name}{suffix}/scale", (width,), _ZERO

    def layer() -> Iterator[_Entry]:
        yield from norm("pre_attention_norm")
        yield from norm("pre_ffw_norm")
        projections = gemma_projections(size, suffix)
        for projection, shape, fan_in in (
            (projections.query, (size.num_heads, width, size.head_dim), width),
            (projections.key_value, (2, size.num_kv_heads, width, size.head_dim), width),
            (projections.output, (size.num_heads, size.head_dim, width), size.num_heads * size.head_dim),
            (projections.gate_up, (2, width, size.mlp_dim), width),
            (projections.down, (size.mlp_dim, width), size.mlp_dim),
        ):
            yield projection.weight, shape, _lecun(fan_in)
            if size.lora_rank:
                yield projection.lora_a, (*shape[:-1], size.lora_rank), _SMALL
                yield projection.lora_b, (*shape[:-2], size.lora_rank, shape[-1]), _SMALL

    yield from _leaves(layer(), "PaliGemma/llm/layers/", part, size.depth)
    yield from _leaves(norm("final_norm"), "PaliGemma/llm/", part)


def _embedding(architecture: Architecture) -> Iterator[Leaf]:
    shape = (architecture.vocab_size, architecture.language.width)
    yield Leaf(name="PaliGemma/llm/embedder/input_embedding", slice_shape=shape, init=_SMALL, part="language_model")


def _projections(architecture: Architecture, width: int) -> Iterator[_Entry]:
    action_dim = architecture.action_dim
    yield from _dense("action_in_proj", action_dim, width)
    yield from _dense("action_out_proj", width, action_dim)
    if architecture.pi05:
        yield from _dense("time_mlp_in", width, width)
        yield from _dense("time_mlp_out", width, width)
    else:
        yield from _dense("state_proj", action_dim, width)
        yield from _dense("action_time_mlp_in", 2 * width, width)
        yield from _dense("action_time_mlp_out", width, width)
