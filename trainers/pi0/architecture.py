"""The sizes of one pi0 model, from a config or from the shapes in a checkpoint."""

import math
from collections.abc import Mapping

import attrs

from registry.schema import Pi0Config
from registry.schema.model import BYTE_TOKENIZER
from registry.schema.sizes import (
    BYTE_VOCAB_SIZE,
    GEMMA_SIZES,
    PALIGEMMA_VOCAB_SIZE,
    VISION_SIZES,
    GemmaSize,
    VisionSize,
)


@attrs.frozen(kw_only=True)
class Architecture:
    """Everything that decides the model's weights and its function."""

    pi05: bool
    vision: VisionSize
    language: GemmaSize
    expert: GemmaSize
    image_size: int
    vocab_size: int
    action_dim: int

    @property
    def tokens_per_image(self) -> int:
        return (self.image_size // self.vision.patch) ** 2

    @classmethod
    def from_config(cls, model: Pi0Config) -> "Architecture":
        return cls(
            pi05=model.pi05,
            vision=VISION_SIZES[model.vision_variant],
            language=GEMMA_SIZES[model.paligemma_variant],
            expert=GEMMA_SIZES[model.action_expert_variant],
            image_size=model.image_size,
            vocab_size=BYTE_VOCAB_SIZE if model.tokenizer == BYTE_TOKENIZER else PALIGEMMA_VOCAB_SIZE,
            action_dim=model.action_dim,
        )

    @classmethod
    def from_shapes(cls, shapes: Mapping[str, tuple[int, ...]]) -> "Architecture":
        """Read the sizes off the leaves. LoRA's alpha leaves no trace there; openpi sets it to the rank.

        Raises:
            KeyError: A leaf that tells a size is missing.
        """
        block = "PaliGemma/img/Transformer/encoderblock"
        depth, width, num_heads, _ = shapes[f"{block}/MultiHeadDotProductAttention_0/query/kernel"]
        patch = shapes["PaliGemma/img/embedding/kernel"][0]
        mlp_dim = shapes[f"{block}/MlpBlock_0/Dense_0/kernel"][-1]
        return cls(
            pi05="time_mlp_in/kernel" in shapes,
            vision=VisionSize(width=width, depth=depth, mlp_dim=mlp_dim, num_heads=num_heads, patch=patch),
            language=_gemma_size(shapes, ""),
            expert=_gemma_size(shapes, "_1"),
            image_size=patch * math.isqrt(shapes["PaliGemma/img/pos_embedding"][1]),
            vocab_size=shapes["PaliGemma/llm/embedder/input_embedding"][0],
            action_dim=shapes["action_in_proj/kernel"][0],
        )


def _gemma_size(shapes: Mapping[str, tuple[int, ...]], suffix: str) -> GemmaSize:
    layers = "PaliGemma/llm/layers"
    depth, num_heads, width, head_dim = shapes[f"{layers}/attn/q_einsum{suffix}/w"]
    size = GemmaSize(
        width=width,
        depth=depth,
        mlp_dim=shapes[f"{layers}/mlp{suffix}/linear"][1],
        num_heads=num_heads,
        head_dim=head_dim,
        num_kv_heads=shapes[f"{layers}/attn/kv_einsum{suffix}/w"][2],
    )
    return size.with_lora(shapes.get(f"{layers}/attn/q_einsum{suffix}/lora_a", (0,))[-1])
