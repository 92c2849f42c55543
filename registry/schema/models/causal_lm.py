"""Causal language models."""

from typing import Literal, Self

import attrs

from registry.schema.fields import NOT_EMPTY, POSITIVE, at_most, operational, setting
from registry.schema.kinds import kind
from registry.schema.models.interface import CompileMode, ModelConfig

Family = Literal["qwen2", "qwen3", "llama"]


@kind("causal_lm")
class CausalLM(ModelConfig):
    """A Qwen2, Qwen3 or Llama model in transformers' layout. Its sizes come with its weights."""

    implementation = "trainers.models.causal_lm.family:CausalLanguageModel"
    offers = ("generate",)
    reads = "prompts"

    lora_rank: int | None = setting(
        None,
        "Train adapters of this rank on every projection of every layer, and nothing else.",
        POSITIVE,
        at_most(4096),
    )
    lora_alpha: float | None = setting(
        None, "Adapters are scaled by lora_alpha / lora_rank. None makes that 1.", POSITIVE
    )
    freeze_embeddings: bool = setting(False, "Leave the token embeddings and the output head as they are.")
    tokenizer_path: str | None = setting(None, "A tokenizer's folder or Hub id. None takes the model's.", NOT_EMPTY)
    tiny_family: Family = setting("qwen2", "Architecture of the tiny fresh model that stands in without weights.")
    pytorch_compile_mode: CompileMode | None = operational(
        "default", "How Torch compiles layers on a GPU. None runs them uncompiled."
    )

    backends = ("torch",)
    title = "language"

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_rank)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    def tiny(self) -> Self:
        return attrs.evolve(self, dtype="float32", tokenizer_path=None, pytorch_compile_mode=None)
