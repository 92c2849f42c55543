"""What GRPO on a language model starts from."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from registry.schema import LanguageConfig
from trainers.algorithms.interface import Ingredients
from trainers.algorithms.rl.rewards import Reward
from trainers.data.interface import Example
from trainers.models.generation import GeneratingSpec


@attrs.frozen
class PromptSet:
    """Examples, each with the tokens of its prompt."""

    examples: Sequence[Example]
    tokens: Sequence[np.ndarray]


@attrs.frozen(kw_only=True)
class LanguageIngredients(Ingredients):
    """The ingredients of GRPO on a language model. `reference_digest` is a hash of the run's first starting weights."""

    config: LanguageConfig
    model: GeneratingSpec
    training: PromptSet
    validation: PromptSet
    reference_digest: str
    reward: Reward
    prompt_rules: int
    are_graded: bool = False

    def identify(self) -> dict[str, Any]:
        path = self.model.start and self.model.start.path
        weights: dict[str, Any] = {"path": path and str(path), "sha256": self.reference_digest}
        weights |= {"step": self.model.start.step} if self.model.start and self.model.start.step is not None else {}
        return {
            "weights": weights,
            "datasets": list(map(str, self.datasets)),
            "data": {"fingerprint": self.fingerprint},
        }
