"""DAPO and GSPO, which are GRPO with other defaults or another ratio."""

from registry.schema.algorithms.grpo import GRPO, Aggregation
from registry.schema.fields import redefault
from registry.schema.kinds import kind


@kind("dapo")
class DAPO(GRPO):
    """GRPO that samples on until it has enough groups of both right and wrong responses, and clips higher."""

    title = "DAPO"

    sampling_rounds: int | None = redefault(GRPO, "sampling_rounds", 10)
    clip_high: float = redefault(GRPO, "clip_high", 0.28)
    dual_clip: float | None = redefault(GRPO, "dual_clip", 10.0)


@kind("gspo")
class GSPO(GRPO):
    """GRPO with one probability ratio for each response: the geometric mean of those of its tokens."""

    title = "GSPO"
    on_torch = "trainers.algorithms.grpo.on_torch:sequence_objective"

    clip_low: float = redefault(GRPO, "clip_low", 3e-4)
    clip_high: float = redefault(GRPO, "clip_high", 4e-4)
    dual_clip: float | None = redefault(GRPO, "dual_clip", None)
    aggregation: Aggregation = redefault(GRPO, "aggregation", "seq-mean-token-mean")
