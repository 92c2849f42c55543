"""Turns rewards into advantages and token weights. None of it depends on how the work is split."""

import numpy as np

from registry.schema.algorithms.grpo import GRPO, Aggregation


def group_advantages(rewards: np.ndarray, *, divide_by_std: bool = True) -> np.ndarray:
    """The advantage of each response over its group, for rewards [groups, responses].

    A group of one has nothing to compare with, and keeps its reward.
    """
    rewards = np.asarray(rewards, np.float64)
    if rewards.shape[1] == 1:
        return rewards
    centred = np.where(is_flat(rewards)[:, None], 0, rewards - rewards.mean(axis=1, keepdims=True))
    return centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-6) if divide_by_std else centred


def is_flat(rewards: np.ndarray) -> np.ndarray:
    return np.asarray((rewards == rewards[:, :1]).all(axis=1))


def whitened(advantages: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Standardise the advantages over all tokens. A response counts as often as it has tokens."""
    centred = advantages - np.average(advantages, weights=lengths)
    return centred / (np.sqrt(np.average(centred**2, weights=lengths)) + 1e-5)


def token_weights(lengths: np.ndarray, aggregation: Aggregation, max_length: int) -> np.ndarray:
    """The weight of each token of each response of one update. Empty responses do not count."""
    responses = max(1, np.count_nonzero(lengths))
    divisors = {
        "token-mean": lengths.sum(),
        "seq-mean-token-sum": responses,
        "seq-mean-token-mean": responses * lengths,
        "seq-mean-token-sum-norm": max_length,
    }
    return np.ones(lengths.shape) / np.maximum(1, divisors[aggregation])


def overlong_penalties(lengths: np.ndarray, settings: GRPO) -> np.ndarray:
    """DAPO's penalty for each response. It grows evenly over the last `overlong_tokens` of the longest."""
    if settings.overlong_tokens is None:
        return np.zeros(lengths.shape)
    share = np.maximum(0, 1 - (settings.max_response_tokens - lengths) / settings.overlong_tokens)
    return share * (1.0 if settings.overlong_penalty is None else settings.overlong_penalty)
