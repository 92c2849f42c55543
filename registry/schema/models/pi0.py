"""The pi0 family: pi0, pi0.5 and pi0-FAST."""

from typing import Literal, Self

import attrs

from registry.schema.fields import NOT_EMPTY, POSITIVE, FieldError, Rule, at_most, operational, setting
from registry.schema.kinds import kind, section
from registry.schema.models.interface import (
    BYTE_TOKENIZER,
    HORIZON,
    BackendName,
    CompileMode,
    Normalization,
    PolicyConfig,
    Precision,
    PrecisionOrFp8,
)
from registry.schema.models.sizes import GEMMA_SIZES, VISION_SIZES, GemmaVariant, VisionVariant
from robots.spec import SLOTS

FITTED = "builtin:fit"

Part = Literal["vision", "language_model", "action_expert"]

_DTYPE = (
    "Type of the arithmetic. Trained weights stay float32. float8 is bfloat16 with the language model's MLPs in FP8, "
    "which is faster on Torch and changes results beyond rounding."
)
_ACTION_DIM = ("Width to which states and actions are padded. For pi0-FAST, the robot's.", POSITIVE, at_most(10_000))
_TOKENS = ("The most tokens in a prompt, with pi0-FAST's actions.", POSITIVE, at_most(100_000))


@section
class Pi0Family(PolicyConfig):
    """What pi0, pi0.5 and pi0-FAST share: a PaliGemma that reads three cameras and a prompt."""

    implementation = "trainers.models.pi0.family:Pi0"
    camera_slots = SLOTS

    dtype: PrecisionOrFp8 = setting("bfloat16", _DTYPE)  # type: ignore[assignment]
    action_dim: int = setting(32, *_ACTION_DIM)
    max_token_len: int = setting(48, *_TOKENS)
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

    @property
    def precision(self) -> Precision:
        """The type of activations and of frozen weights."""
        return "bfloat16" if self.dtype == "float8" else self.dtype

    @property
    def backends(self) -> tuple[BackendName, ...]:
        return ("torch",) if self.dtype == "float8" else super().backends

    @property
    def has_adapters(self) -> bool:
        return bool(GEMMA_SIZES[self.paligemma_variant].lora_rank)

    def _titled(self, name: str) -> str:
        return f"{name} in float8" if self.dtype == "float8" else name

    def _tiny(self, **own: str) -> Self:
        sizes = {"paligemma_variant": _shrunk(self.paligemma_variant), "vision_variant": "tiny", "image_size": 56}
        plain = {"dtype": "float32", "tokenizer": BYTE_TOKENIZER, "max_token_len": 1024, "pytorch_compile_mode": None}
        return attrs.evolve(self, **sizes, **plain, **own)  # type: ignore[arg-type]

    def __attrs_post_init__(self) -> None:
        if self.image_size % (patch := VISION_SIZES[self.vision_variant].patch):
            raise FieldError("image_size", f"must be a multiple of the patch size, {patch}, not {self.image_size}.")


@kind("pi0")
class Pi0Config(Pi0Family):
    """pi0 or pi0.5: PaliGemma with an action expert that is trained by flow matching."""

    offers = ("act", "imitate", "explore")

    pi05: bool = setting(False, "Build pi0.5, which normalises by quantiles and has no state token, and not pi0.")
    max_token_len: int = setting(attrs.Factory(lambda self: 200 if self.pi05 else 48, takes_self=True), *_TOKENS)
    discrete_state_input: bool = setting(
        attrs.Factory(lambda self: self.pi05, takes_self=True), "Write the state into pi0.5's prompt."
    )
    action_expert_variant: GemmaVariant = setting("gemma_300m", "Size of the action expert; *_lora adds adapters.")
    max_delay: int | None = setting(
        None, "For real-time chunking, train on chunks of which up to so many first steps are given.", POSITIVE
    )
    preparation: Literal["lerobot", "lerobot_0_4"] | None = setting(
        None, "Resize pictures and write prompts as LeRobot does, or as it did up to 0.4.4. None is openpi's way."
    )

    @property
    def title(self) -> str:
        return self._titled("pi0.5" if self.pi05 else "pi0")

    @property
    def usual_normalization(self) -> Normalization:
        return "quantile" if self.pi05 else "z_score"

    @property
    def has_adapters(self) -> bool:
        return super().has_adapters or bool(GEMMA_SIZES[self.action_expert_variant].lora_rank)

    def tiny(self) -> Self:
        return self._tiny(action_expert_variant=_shrunk(self.action_expert_variant))

    def __attrs_post_init__(self) -> None:
        language, expert = GEMMA_SIZES[self.paligemma_variant], GEMMA_SIZES[self.action_expert_variant]
        if any(getattr(language, size) != getattr(expert, size) for size in ("depth", "num_heads", "head_dim")):
            raise FieldError(
                "action_expert_variant",
                f"must have the depth and heads of paligemma_variant {self.paligemma_variant!r}, as the two attend "
                f"jointly; {self.action_expert_variant!r} does not.",
            )
        if (self.max_delay or 0) >= self.action_horizon:
            raise FieldError("max_delay", f"must be below action_horizon={self.action_horizon}, not {self.max_delay}.")
        super().__attrs_post_init__()


@kind("pi0_fast")
class Pi0FASTConfig(Pi0Family):
    """pi0-FAST: PaliGemma alone, which writes its actions as tokens."""

    offers = ("act", "imitate")

    action_horizon: int = setting(32, *HORIZON)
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

    usual_normalization = "quantile"

    @property
    def title(self) -> str:
        return self._titled("pi0-FAST")

    def tiny(self) -> Self:
        return self._tiny(action_tokenizer=FITTED)


def _shrunk(variant: GemmaVariant) -> GemmaVariant:
    return "tiny_lora" if GEMMA_SIZES[variant].lora_rank else "tiny"
