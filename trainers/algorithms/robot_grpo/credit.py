"""Turns the episodes' returns into advantages and action weights."""

from typing import NamedTuple

import numpy as np

from registry.schema import RobotGRPO
from trainers.algorithms.rl.advantages import group_advantages
from trainers.core.batch import Array


class Targets(NamedTuple):
    """What the objective is given for chunks of C actions of D numbers. An action of weight 0 counts in nothing."""

    old_log_prob: Array  # float32 [B, C, D]
    advantage: Array  # float32 [B]
    weight: Array  # float32 [B, C]


def advantages(returns: np.ndarray, settings: RobotGRPO) -> np.ndarray:
    """The advantage of each episode of one group.

    It is 0 for all if the group is flat or filtered out, and for a lost episode, whose return is NaN.
    """
    result, counted = np.zeros(len(returns)), np.isfinite(returns)
    if counted.sum() > 1:
        low, high, mean = settings.min_group_reward, settings.max_group_reward, returns[counted].mean()
        if (low is None or mean >= low) and (high is None or mean <= high):
            result[counted] = group_advantages(returns[None, counted])[0]
    return result


def action_weights(length: int, settings: RobotGRPO) -> np.ndarray:
    """The weights [chunks, actions] of an episode of `length` steps.

    They make short and long episodes weigh about the same.
    """
    chunks = -(-length // settings.actions_per_call)
    counted = np.arange(chunks * settings.actions_per_call).reshape(chunks, -1) < length
    return (counted | (settings.reward_level == "chunk")) * settings.max_episode_steps / length
