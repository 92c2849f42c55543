"""The sizes behind each model variant's name."""

from typing import Literal

import attrs


@attrs.frozen(kw_only=True)
class VisionSize:
    """The sizes of a vision transformer."""

    width: int
    depth: int
    mlp_dim: int
    num_heads: int
    patch: int = 14


@attrs.frozen(kw_only=True)
class GemmaSize:
    """The sizes of a Gemma transformer. A LoRA rank of 0 means that it has no adapters."""

    width: int
    depth: int
    mlp_dim: int
    num_heads: int
    head_dim: int
    num_kv_heads: int = 1
    lora_rank: int = 0
    lora_alpha: float = 0.0

    def with_lora(self, rank: int) -> "GemmaSize":
        return attrs.evolve(self, lora_rank=rank, lora_alpha=float(rank))


VisionVariant = Literal["so400m", "tiny", "demo"]
VISION_SIZES: dict[VisionVariant, VisionSize] = {
    "so400m": VisionSize(width=1152, depth=27, mlp_dim=4304, num_heads=16),
    "tiny": VisionSize(width=32, depth=2, mlp_dim=64, num_heads=4),
    "demo": VisionSize(width=48, depth=1, mlp_dim=96, num_heads=2),
}

_GEMMA_2B = GemmaSize(width=2048, depth=18, mlp_dim=16384, num_heads=8, head_dim=256)
_GEMMA_300M = GemmaSize(width=1024, depth=18, mlp_dim=4096, num_heads=8, head_dim=256)
_TINY = GemmaSize(width=64, depth=2, mlp_dim=128, num_heads=2, head_dim=16)

GemmaVariant = Literal[
    "gemma_2b", "gemma_2b_lora", "gemma_300m", "gemma_300m_lora", "dummy", "tiny", "tiny_lora", "demo"
]
GEMMA_SIZES: dict[GemmaVariant, GemmaSize] = {
    "gemma_2b": _GEMMA_2B,
    "gemma_2b_lora": _GEMMA_2B.with_lora(16),
    "gemma_300m": _GEMMA_300M,
    "gemma_300m_lora": _GEMMA_300M.with_lora(32),
    "dummy": GemmaSize(width=64, depth=4, mlp_dim=128, num_heads=8, head_dim=16),
    "tiny": _TINY,
    "tiny_lora": _TINY.with_lora(4),
    "demo": GemmaSize(width=48, depth=3, mlp_dim=96, num_heads=2, head_dim=32),
}


@attrs.frozen(kw_only=True)
class LlamaSize:
    """The sizes of a Llama transformer."""

    width: int
    depth: int
    mlp_dim: int
    num_heads: int
    vocab_size: int


@attrs.frozen(kw_only=True)
class OpenVLASize:
    """The sizes of OpenVLA-OFT's two vision towers and its language model."""

    dino: VisionSize
    siglip: VisionSize
    llama: LlamaSize
    image_size: int


OpenVLAVariant = Literal["7b", "tiny"]
OPENVLA_SIZES: dict[OpenVLAVariant, OpenVLASize] = {
    "7b": OpenVLASize(
        dino=VisionSize(width=1024, depth=24, mlp_dim=4096, num_heads=16),
        siglip=VISION_SIZES["so400m"],
        llama=LlamaSize(width=4096, depth=32, mlp_dim=11008, num_heads=32, vocab_size=32064),
        image_size=224,
    ),
    "tiny": OpenVLASize(
        dino=VisionSize(width=24, depth=3, mlp_dim=96, num_heads=2),
        siglip=VisionSize(width=32, depth=3, mlp_dim=64, num_heads=4),
        llama=LlamaSize(width=64, depth=2, mlp_dim=128, num_heads=4, vocab_size=704),
        image_size=56,
    ),
}

PALIGEMMA_VOCAB_SIZE = 257_152
BYTE_VOCAB_SIZE = 259
BYTE_FAST_VOCAB_SIZE = 2560  # with room for action tokens
