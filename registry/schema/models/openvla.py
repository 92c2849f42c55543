"""OpenVLA-OFT."""

from typing import Self

import attrs

from registry.schema.fields import NOT_EMPTY, NOT_NEGATIVE, POSITIVE, FieldError, at_most, operational, setting
from registry.schema.kinds import kind
from registry.schema.models.interface import BYTE_TOKENIZER, HORIZON, CompileMode, PolicyConfig
from registry.schema.models.sizes import OPENVLA_SIZES, OpenVLAVariant
from robots.spec import SLOTS


@kind("openvla_oft")
class OpenVLAOFTConfig(PolicyConfig):
    """OpenVLA-OFT as RLinf runs it: one camera, two vision towers, and a Llama that gives all action tokens at once."""

    implementation = "trainers.models.openvla.family:OpenVLA"
    offers = ("act", "explore")
    camera_slots = SLOTS[:1]

    variant: OpenVLAVariant = setting("7b", "Size of the towers and the language model.")
    lora_rank: int | None = setting(
        None, "Train adapters of this rank on every linear layer, and nothing else.", POSITIVE, at_most(4096)
    )
    lora_alpha: float | None = setting(
        None, "Adapters are scaled by lora_alpha / lora_rank. None makes that 1.", POSITIVE
    )
    action_dim: int = setting(7, "Numbers in one of the robot's actions.", POSITIVE, at_most(10_000))
    action_horizon: int = setting(8, *HORIZON)
    max_token_len: int = setting(128, "The most tokens in a prompt.", POSITIVE, at_most(100_000))
    temperature: float = setting(
        1.6, "Divides the logits, wherever actions are drawn. 0 takes the likeliest.", NOT_NEGATIVE
    )
    tokenizer: str | None = setting(
        None, f"A SentencePiece model, or {BYTE_TOKENIZER}. None takes the one beside the weights.", NOT_EMPTY
    )
    pytorch_compile_mode: CompileMode | None = operational(
        "default", "How Torch compiles layers on a GPU. None runs them uncompiled."
    )

    backends = ("torch",)
    title = "OpenVLA-OFT"
    usual_normalization = "quantile"

    @property
    def image_size(self) -> int:
        return OPENVLA_SIZES[self.variant].image_size

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_rank)

    def tiny(self) -> Self:
        plain = attrs.evolve(self, dtype="float32", tokenizer=BYTE_TOKENIZER, pytorch_compile_mode=None)
        return attrs.evolve(plain, variant="tiny", max_token_len=1024)

    def __attrs_post_init__(self) -> None:
        if not self.uses_quantiles:
            raise FieldError("normalization", "must be quantile: OpenVLA-OFT's action tokens cover only that range.")
