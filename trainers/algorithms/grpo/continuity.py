"""What keeps a resumed run on the prompts and rewards that it began with.

A checkpoint records the version of the rules by which its prompts were read. Release 0.1.0 recorded none. Its rules,
version 1, chose a reward by `data_source` alone and refused fewer rows, and its fingerprint saw less.
"""

import hashlib
import json
import logging
from typing import Any

import attrs

from registry.diff import Change
from registry.schema import LanguageConfig
from trainers.checkpoint.folder import Checkpoint
from trainers.data.interface import Example, Examples
from trainers.runs import resuming

log = logging.getLogger(__name__)

FIRST_RULES, RULES = 1, 2

_FIRST_REWARDS = {"openai/gsm8k": "gsm8k", "gsm8k": "gsm8k", "sums": "leading_integer"}


def rules_of(resumed: Checkpoint | None) -> int:
    return resumed.facts.get("prompt_rules", FIRST_RULES) if resumed else RULES


def by_first_rules(examples: Examples, config: LanguageConfig) -> Examples:
    """The examples with the rewards that release 0.1.0 chose for them."""

    def as_then(example: Example) -> Example:
        if "reward_model" in example.row:
            return attrs.evolve(example, reward=_FIRST_REWARDS.get(str(example.row.get("data_source")), "boxed_math"))
        return attrs.evolve(example, reward="boxed_math") if "solutions" in example.row else example

    then = Examples([*map(as_then, examples.training)], [*map(as_then, examples.validation)], examples.files)
    if config.algorithm.reward == "auto" and any(
        now.reward != old.reward for now, old in zip(examples.all, then.all, strict=True)
    ):
        log.warning(
            "This run keeps the rewards that it began with. A new one would go by the form that prompts ask for."
        )
    return then


def fingerprint(examples: Examples) -> str:
    """A hash of every field of every row, whatever the files' names and formats."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    digest = hashlib.sha256(f"{len(examples.training)}".encode())
    for example in examples.all:
        content = [example.prompt, example.answers, example.reward, dict(example.row)]
        digest.update(json.dumps(content, sort_keys=True, default=plain).encode())
    return digest.hexdigest()[:32]


def changes(resumed: Checkpoint, config: LanguageConfig, examples: Examples, current: str) -> list[Change]:
    """`resuming.check_changes`, with the kind of fingerprint that the checkpoint has. `current` is today's kind."""
    if "prompt_rules" not in resumed.facts:
        content = [[example.prompt, example.answers] for example in examples.training]
        current = hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:32]
    return resuming.check_changes(resumed, config, current)
