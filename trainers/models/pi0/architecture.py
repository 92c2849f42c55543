"""The sizes of one pi0 model, from a config or from the shapes in a checkpoint."""

import math
from collections.abc import Mapping

import attrs

from registry.schema import Pi0Config, Pi0Family
from registry.schema.models.interface import BYTE_TOKENIZER
from registry.schema.models.sizes import (
    BYTE_FAST_VOCAB_SIZE,
    BYTE_VOCAB_SIZE,
    GEMMA_SIZES,
    PALIGEMMA_VOCAB_SIZE,
    VISION_SIZES,
    GemmaSize,
    VisionSize,
)
from robots.spec import SLOTS
from trainers.core.batch import BatchShape

EPSILON = 1e-6
"""The epsilon of Gemma's norm."""

FUSED_EXPERT, MOST_FUSED_ROWS = GEMMA_SIZES["gemma_300m"], 512
"""The expert, and the action tokens in a batch, for which each backend's kernels are cut."""


@attrs.frozen(kw_only=True)
class Architecture:
    """Everything that decides the model's weights and its function.

    pi0-FAST has no `expert`. None of its weights depend on the actions, so its `action_dim` is 0.
    """

    pi05: bool
    vision: VisionSize
    language: GemmaSize
    expert: GemmaSize | None
    image_size: int
    vocab_size: int
    action_dim: int

    @property
    def title(self) -> str:
        return "pi0-FAST" if self.expert is None else "pi0.5" if self.pi05 else "pi0"

    @property
    def gemmas(self) -> dict[str, GemmaSize]:
        """The transformers, by the suffix of their modules' names."""
        return {"": self.language} | ({"_1": self.expert} if self.expert else {})

    @property
    def tokens_per_image(self) -> int:
        return (self.image_size // self.vision.patch) ** 2

    def picture_tokens(self, shape: BatchShape) -> int:
        """The number of picture tokens in a sample. pi0-FAST also looks at the cameras that have no picture."""
        return len(shape.cameras if self.expert else SLOTS) * self.tokens_per_image

    def prefix_length(self, shape: BatchShape) -> int:
        return self.picture_tokens(shape) + shape.prompt_length

    def suffix_length(self, shape: BatchShape) -> int:
        return shape.action_horizon + (not self.pi05) if self.expert else shape.action_tokens

    @classmethod
    def from_config(cls, model: Pi0Family) -> "Architecture":
        flow = model if isinstance(model, Pi0Config) else None
        bytes_size = BYTE_VOCAB_SIZE if flow else BYTE_FAST_VOCAB_SIZE
        return cls(
            pi05=bool(flow and flow.pi05),
            vision=VISION_SIZES[model.vision_variant],
            language=GEMMA_SIZES[model.paligemma_variant],
            expert=GEMMA_SIZES[flow.action_expert_variant] if flow else None,
            image_size=model.image_size,
            vocab_size=bytes_size if model.tokenizer == BYTE_TOKENIZER else PALIGEMMA_VOCAB_SIZE,
            action_dim=flow.action_dim if flow else 0,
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
        is_fast = all(name.startswith("PaliGemma/") and "einsum_1" not in name for name in shapes)
        return cls(
            pi05="time_mlp_in/kernel" in shapes,
            vision=VisionSize(width=width, depth=depth, mlp_dim=mlp_dim, num_heads=num_heads, patch=patch),
            language=_gemma_size(shapes, ""),
            expert=None if is_fast else _gemma_size(shapes, "_1"),
            image_size=patch * math.isqrt(shapes["PaliGemma/img/pos_embedding"][1]),
            vocab_size=shapes["PaliGemma/llm/embedder/input_embedding"][0],
            action_dim=0 if is_fast else shapes["action_in_proj/kernel"][0],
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
