"""Prompts with their answers, for language models."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import attrs

from registry.schema.data.interface import BUILTIN, SPLIT_SEED, DataConfig
from registry.schema.fields import FRACTION, NOT_EMPTY, PINS, POSITIVE, at_most, operational, setting
from registry.schema.kinds import kind


@kind("prompts")
class Prompts(DataConfig):
    """Prompts with their answers: verl's parquet, AReaL-boba's JSON lines, or raw GSM8K in either container."""

    implementation = "trainers.data.sources.prompts.files:PromptFiles"
    gives = "prompts"

    train_files: tuple[str, ...] = setting(
        (), "Paths, gs:// URLs, hf://datasets/OWNER/NAME/FILE, or builtin:sums. Their rows are joined."
    )
    val_files: tuple[str, ...] = setting(
        (), "Files of validation prompts. Without any, val_fraction of train_files is held out."
    )
    val_fraction: float = setting(0.0, "Share of the data that is held out for validation.", FRACTION)
    split_seed: int | None = setting(*SPLIT_SEED)
    revision: str | None = setting(None, "Hub revision of the data. None takes the default.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that the data must have: FILE:HEX, or the HEX alone.", PINS)
    max_prompt_tokens: int = setting(1024, "The longest prompt, with its chat template.", POSITIVE, at_most(1_000_000))
    overlong_prompts: Literal["drop", "error"] = setting(
        "drop", "What becomes of prompts over max_prompt_tokens. No prompt is ever cut."
    )

    def read_overrides(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Prompts of the user's own are not validated on built-in ones, unless the overrides ask for that."""
        is_own = any(not str(source).startswith(BUILTIN) for source in values.get("data.train_files") or ())
        is_stand_in = self.val_files and all(own.startswith(BUILTIN) for own in (*self.train_files, *self.val_files))
        return {"data.val_files": [], **values} if is_own and is_stand_in else dict(values)

    def tiny(self) -> Self:
        """These settings for `--tiny`: generated sums, in the format of the files that they stand in for."""
        first = next(iter(self.train_files), "")
        generated = f"{BUILTIN}{'boxed' if first.endswith('.jsonl') else 'gsm8k'}_sums"
        sums = first if first.startswith(BUILTIN) else generated
        return attrs.evolve(self, train_files=(sums,), val_files=(f"{sums}/held_out",), revision=None, sha256=())
