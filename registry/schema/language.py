"""A language model, and the prompts that it trains on."""

from typing import Literal

import attrs

from registry.schema.fields import FRACTION, NOT_EMPTY, PINS, POSITIVE, at_most, operational, setting, tag
from registry.schema.model import CompileMode, Precision

Family = Literal["qwen2", "qwen3", "llama"]


@attrs.frozen(kw_only=True)
class CausalLM:
    """A Qwen2, Qwen3 or Llama model in transformers' layout. Its sizes come with its weights."""

    type: Literal["causal_lm"] = tag("causal_lm")
    dtype: Precision = setting("bfloat16", "Type of the arithmetic. Trained weights are float32 either way.")
    lora_rank: int | None = setting(
        None,
        "Train adapters of this rank on every projection of every layer, and nothing else.",
        POSITIVE,
        at_most(4096),
    )
    lora_alpha: float | None = setting(None, "Adapters are scaled by this over the rank. None is the rank.", POSITIVE)
    freeze_embeddings: bool = setting(False, "Leave the token embeddings and the output head as they are.")
    tokenizer_path: str | None = setting(None, "A tokenizer's folder or Hub id. None takes the model's.", NOT_EMPTY)
    tiny_family: Family = setting("qwen2", "Architecture of the tiny fresh model that stands in without weights.")
    pytorch_compile_mode: CompileMode | None = operational(
        "default", "How Torch compiles layers on a GPU. None runs them uncompiled."
    )

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0


@attrs.frozen(kw_only=True)
class Prompts:
    """Prompts with their answers: verl's parquet, AReaL-boba's JSON lines, or raw GSM8K in either container."""

    type: Literal["prompts"] = tag("prompts")
    train_files: tuple[str, ...] = setting(
        (), "Paths, gs:// URLs, hf://datasets/OWNER/NAME/FILE, or builtin:sums. Their rows are joined."
    )
    val_files: tuple[str, ...] = setting((), "The same for validation. Without any, val_fraction is held out.")
    val_fraction: float = setting(0.0, "Share of the data that is held out for validation.", FRACTION)
    revision: str | None = setting(None, "Hub revision of the data. None takes the default.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that the data must have: FILE:HEX, or the HEX alone.", PINS)
    max_prompt_tokens: int = setting(1024, "The longest prompt, with its chat template.", POSITIVE, at_most(1_000_000))
    overlong_prompts: Literal["drop", "error"] = setting("drop", "What becomes of longer ones. None is ever cut.")
