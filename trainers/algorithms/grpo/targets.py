"""What GRPO's objective is given besides the tokens, and what it measures."""

from typing import NamedTuple

from trainers.core.batch import Array


class Targets(NamedTuple):
    """What the objective is given for each response token, as float32 [R] each.

    A token of weight 0 does not count. If `old_log_prob` is None, the model's present log-probs stand in.
    """

    advantage: Array
    weight: Array
    sampled_log_prob: Array
    old_log_prob: Array | None
    reference_log_prob: Array | None


STATISTICS = ("clip_fraction", "dual_clip_fraction", "approx_kl", "kl", "entropy", "sampler_gap")
"""What the objective sums over the tokens, besides their count."""
