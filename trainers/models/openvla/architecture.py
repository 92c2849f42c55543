"""OpenVLA-OFT's sizes and constants, and the table of its weights under their published names."""

import math
from collections.abc import Iterable, Iterator

import attrs

from registry.schema import OpenVLAOFTConfig
from registry.schema.models.sizes import OPENVLA_SIZES, LlamaSize, OpenVLASize, VisionSize
from trainers.core.leaves import Init, Leaf

DINO, SIGLIP = "vision_backbone.featurizer", "vision_backbone.fused_featurizer"
EMBEDDING = "language_model.model.embed_tokens.weight"
ACTION_TOKENS = 256
_SPARE_TOKENS = 64  # pad the vocabulary, after the action tokens
_REGISTERS = 4

_NORMAL, _ONE, _ZERO = Init("normal", 0.02), Init("constant", 1.0), Init("constant", 0.0)

Colour = tuple[float, ...]


@attrs.frozen(kw_only=True)
class Constants:
    """The constants that a checkpoint's JSON files may set. The pictures' statistics are DINOv2's and then SigLIP's."""

    norm_epsilon: float = 1e-6  # transformers' default, and not Llama-2's own
    rope_base: float = 10_000.0
    means: tuple[Colour, ...] = ((0.484375, 0.455078125, 0.40625), (0.5, 0.5, 0.5))
    deviations: tuple[Colour, ...] = ((0.228515625, 0.2236328125, 0.224609375), (0.5, 0.5, 0.5))


@attrs.frozen(kw_only=True)
class Architecture:
    """Everything that decides the model's weights and its function."""

    model: OpenVLAOFTConfig
    constants: Constants = Constants()

    @property
    def size(self) -> OpenVLASize:
        return OPENVLA_SIZES[self.model.variant]

    @property
    def first_action_token(self) -> int:
        return self.size.llama.vocab_size - _SPARE_TOKENS - ACTION_TOKENS


def patches(size: OpenVLASize) -> int:
    return (size.image_size // size.dino.patch) ** 2


def leaf_table(model: OpenVLAOFTConfig) -> list[Leaf]:
    """The leaves of OpenVLA-OFT. What the published checkpoints store but the model never reads is kept, untrained."""
    size, rank = OPENVLA_SIZES[model.variant], model.lora_rank
    joined = size.dino.width + size.siglip.width
    used = [
        *_tower(DINO, size.dino, patches(size)),
        _leaf(f"{DINO}.cls_token", 1, 1, size.dino.width),
        _leaf(f"{DINO}.reg_token", 1, _REGISTERS, size.dino.width),
        *_tower(SIGLIP, size.siglip, patches(size)),
        *_linear("projector.fc1", 4 * joined, joined),
        *_linear("projector.fc2", size.llama.width, 4 * joined),
        *_linear("projector.fc3", size.llama.width, size.llama.width),
        *_llama(size.llama),
    ]
    leaves = [attrs.evolve(leaf, trained=not rank) for leaf in used]
    leaves += [attrs.evolve(leaf, trained=False) for leaf in _unused(size)]
    for leaf in used if rank else ():
        if rank and leaf.name.endswith(".weight") and len(leaf.shape) > 1 and leaf.name != EMBEDDING:
            module, (outputs, *inputs) = leaf.name.removesuffix(".weight"), leaf.shape
            down = _leaf(f"{module}.lora_A.weight", rank, math.prod(inputs), init=Init("normal", 1 / rank))
            up = _leaf(f"{module}.lora_B.weight", outputs, rank, init=_ZERO)
            leaves += [attrs.evolve(factor, adapter=True) for factor in (down, up)]
    return leaves


def _leaf(name: str, *shape: int, init: Init = _NORMAL) -> Leaf:
    return Leaf(name=name, slice_shape=shape, init=init)


def _linear(name: str, outputs: int, *inputs: int) -> Iterator[Leaf]:
    yield _leaf(f"{name}.weight", outputs, *inputs)
    yield _leaf(f"{name}.bias", outputs, init=_ZERO)


def _layer_norm(name: str, width: int) -> Iterator[Leaf]:
    yield _leaf(f"{name}.weight", width, init=_ONE)
    yield _leaf(f"{name}.bias", width, init=_ZERO)


def _mlp(name: str, size: VisionSize) -> Iterator[Leaf]:
    yield from _linear(f"{name}.mlp.fc1", size.mlp_dim, size.width)
    yield from _linear(f"{name}.mlp.fc2", size.width, size.mlp_dim)


def _block(tower: str, index: int, size: VisionSize) -> Iterator[Leaf]:
    name = f"{tower}.blocks.{index}"
    yield from _linear(f"{name}.attn.qkv", 3 * size.width, size.width)
    yield from _linear(f"{name}.attn.proj", size.width, size.width)
    yield from _mlp(name, size)
    for branch in (1, 2):
        yield from _layer_norm(f"{name}.norm{branch}", size.width)
        if tower == DINO:
            yield _leaf(f"{name}.ls{branch}.scale_factor", size.width, init=_ONE)


def _tower(name: str, size: VisionSize, patches: int) -> Iterator[Leaf]:
    yield _leaf(f"{name}.pos_embed", 1, patches, size.width)
    yield from _linear(f"{name}.patch_embed.proj", size.width, 3, size.patch, size.patch)
    for index in range(size.depth - 1):
        yield from _block(name, index, size)


def _unused(size: OpenVLASize) -> Iterator[Leaf]:
    for name, tower in ((DINO, size.dino), (SIGLIP, size.siglip)):
        yield from _block(name, tower.depth - 1, tower)
        yield from _layer_norm(f"{name}.norm", tower.width)
    pool, width = f"{SIGLIP}.attn_pool", size.siglip.width
    yield _leaf(f"{pool}.latent", 1, 1, width)
    for name, outputs in (("q", width), ("kv", 2 * width), ("proj", width)):
        yield from _linear(f"{pool}.{name}", outputs, width)
    yield from _layer_norm(f"{pool}.norm", width)
    yield from _mlp(pool, size.siglip)


def _llama(size: LlamaSize) -> Iterator[Leaf]:
    yield _leaf(EMBEDDING, size.vocab_size, size.width)
    for layer in (f"language_model.model.layers.{index}" for index in range(size.depth)):
        for name in "qkvo":
            yield _leaf(f"{layer}.self_attn.{name}_proj.weight", size.width, size.width)
        for name in ("gate", "up"):
            yield _leaf(f"{layer}.mlp.{name}_proj.weight", size.mlp_dim, size.width)
        yield _leaf(f"{layer}.mlp.down_proj.weight", size.width, size.mlp_dim)
        for name in ("input", "post_attention"):
            yield _leaf(f"{layer}.{name}_layernorm.weight", size.width, init=_ONE)
    yield _leaf("language_model.model.norm.weight", size.width, init=_ONE)
    yield _leaf("language_model.lm_head.weight", size.vocab_size, size.width)


def without_value_head(names: Iterable[str]) -> list[str]:
    """RLinf's PPO saves its critic among the policy's tensors, where the policy has no use for it."""
    return [name for name in names if not name.startswith("value_head.")]
