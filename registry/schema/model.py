"""The model, and the weights that it starts from."""

from typing import ClassVar, Literal

import attrs

from registry.schema.fields import (
    NOT_EMPTY,
    NOT_NEGATIVE,
    PINS,
    POSITIVE,
    FieldError,
    Rule,
    at_most,
    operational,
    setting,
    tag,
)
from registry.schema.sizes import GEMMA_SIZES, OPENVLA_SIZES, VISION_SIZES, GemmaVariant, OpenVLAVariant, VisionVariant
from robots.spec import SLOTS

BYTE_TOKENIZER = "builtin:bytes"
FITTED = "builtin:fit"
WEAK_START = "builtin:demo"

Precision = Literal["bfloat16", "float32"]
Part = Literal["vision", "language_model", "action_expert"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


_ACTION_DIM = ("Width to which states and actions are padded. For pi0-FAST, the robot's.", POSITIVE, at_most(10_000))
_HORIZON = ("Steps in one chunk of actions.", POSITIVE, at_most(10_000))
_TOKENS = ("The most tokens in a prompt, with pi0-FAST's actions. What is longer is cut.", POSITIVE, at_most(100_000))


@attrs.frozen(kw_only=True)
class _PaliGemma:
    """What the pi0 family shares."""

    action_dim: int = setting(32, *_ACTION_DIM)
    dtype: Precision = setting("bfloat16", "Type of the arithmetic. Trained weights are float32 either way.")
    paligemma_variant: GemmaVariant = setting("gemma_2b", "Size of the language model; *_lora adds adapters.")
    vision_variant: VisionVariant = setting("so400m", "Size of the vision tower.")
    image_size: int = setting(
        224, "Side of the square to which pictures are resized, in pixels.", POSITIVE, at_most(4096)
    )
    freeze: tuple[Part, ...] = setting((), "Parts that do not train. Their LoRA adapters still do.")
    tokenizer: str = setting(
        "gs://big_vision/paligemma_tokenizer.model",
        f"A SentencePiece model (path, gs:// URL or Hub id), or {BYTE_TOKENIZER}.",
        NOT_EMPTY,
    )
    pytorch_compile_mode: CompileMode | None = operational(
        "default", "How Torch compiles layers on a GPU. None runs them uncompiled."
    )

    def __attrs_post_init__(self) -> None:
        if self.image_size % (patch := VISION_SIZES[self.vision_variant].patch):
            raise FieldError("image_size", f"must be a multiple of the patch size, {patch}, not {self.image_size}.")


@attrs.frozen(kw_only=True)
class Pi0Config(_PaliGemma):
    """pi0 or pi0.5: PaliGemma with an action expert that is trained by flow matching."""

    type: Literal["pi0"] = tag("pi0")
    pi05: bool = setting(False, "Build pi0.5, which normalises by quantiles and has no state token, and not pi0.")
    action_horizon: int = setting(50, *_HORIZON)
    max_token_len: int = setting(attrs.Factory(lambda self: 200 if self.pi05 else 48, takes_self=True), *_TOKENS)
    discrete_state_input: bool = setting(
        attrs.Factory(lambda self: self.pi05, takes_self=True), "Write the state into pi0.5's prompt."
    )
    action_expert_variant: GemmaVariant = setting("gemma_300m", "Size of the action expert; *_lora adds adapters.")

    @property
    def title(self) -> str:
        return "pi0.5" if self.pi05 else "pi0"

    @property
    def uses_quantiles(self) -> bool:
        return self.pi05

    def __attrs_post_init__(self) -> None:
        language, expert = GEMMA_SIZES[self.paligemma_variant], GEMMA_SIZES[self.action_expert_variant]
        if any(getattr(language, size) != getattr(expert, size) for size in ("depth", "num_heads", "head_dim")):
            raise FieldError(
                "action_expert_variant",
                f"must have the depth and heads of paligemma_variant {self.paligemma_variant!r}, as the two attend "
                f"jointly; {self.action_expert_variant!r} does not.",
            )
        super().__attrs_post_init__()


@attrs.frozen(kw_only=True)
class Pi0FASTConfig(_PaliGemma):
    """pi0-FAST: PaliGemma alone, which writes its actions as tokens."""

    type: Literal["pi0_fast"] = tag("pi0_fast")
    action_horizon: int = setting(32, *_HORIZON)
    max_token_len: int = setting(250, *_TOKENS)
    action_tokenizer: str = setting(
        "physical-intelligence/fast",
        f"The folder of a FAST tokenizer (path, gs:// URL or Hub id), or {FITTED} to fit one on the data.",
        NOT_EMPTY,
    )
    camera_names: tuple[str, ...] = setting(
        SLOTS,
        "The model's names for the base, left wrist and right wrist camera. It reads them in alphabetical order.",
        Rule(lambda names: len(names) == len(set(names)) == len(SLOTS), "three different names"),
    )

    title: ClassVar[str] = "pi0-FAST"
    uses_quantiles: ClassVar[bool] = True


@attrs.frozen(kw_only=True)
class OpenVLAOFTConfig:
    """OpenVLA-OFT as RLinf runs it: one camera, two vision towers, and a Llama that gives all action tokens at once."""

    type: Literal["openvla_oft"] = tag("openvla_oft")
    variant: OpenVLAVariant = setting("7b", "Size of the towers and the language model.")
    dtype: Precision = setting("bfloat16", "Type of the arithmetic. Trained weights are float32 either way.")
    lora_rank: int | None = setting(
        None, "Train adapters of this rank on every linear layer, and nothing else.", POSITIVE, at_most(4096)
    )
    lora_alpha: float | None = setting(None, "Adapters are scaled by this over the rank. None is the rank.", POSITIVE)
    action_dim: int = setting(7, "Numbers in one of the robot's actions.", POSITIVE, at_most(10_000))
    action_horizon: int = setting(8, *_HORIZON)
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

    title: ClassVar[str] = "OpenVLA-OFT"
    uses_quantiles: ClassVar[bool] = True

    @property
    def image_size(self) -> int:
        return OPENVLA_SIZES[self.variant].image_size

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0


Pi0Family = Pi0Config | Pi0FASTConfig
RobotModel = Pi0Family | OpenVLAOFTConfig


@attrs.frozen(kw_only=True)
class WeightLoader:
    """The weights that a new run starts from."""

    params_path: str | None = setting(
        None,
        f"A checkpoint in any layout: a path, gs:// URL or Hub id. None starts from random weights. {WEAK_START} "
        "first trains the model on the data as the demo does.",
        NOT_EMPTY,
    )
    revision: str | None = setting(None, "Hub revision of the weights. A local copy is held to a commit.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that the weights must have: FILE:HEX, or the HEX alone.", PINS)
    allow_random: bool = operational(False, "Let a full-size model start from random weights when there is no path.")
