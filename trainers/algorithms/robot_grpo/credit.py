"""From how the episodes ended to what each action's loss is multiplied by."""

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
    """Of one group. 0 for all if it is flat or filtered out, and for a lost episode, whose return is NaN."""
    result, counted = np.zeros(len(returns)), np.isfinite(returns)
    if counted.sum() > 1:
        low, high, mean = settings.min_group_reward, settings.max_group_reward, returns[counted].mean()
        if (low is None or mean >= low) and (high is None or mean <= high):
            result[counted] = group_advantages(returns[None, counted])[0]
    return result


def action_weights(length: int, settings: RobotGRPO) -> np.ndarray:
    """For an episode of so many steps: [chunks, actions]. Short and long episodes so weigh about the same."""
    chunks = -(-length // settings.actions_per_call)
    counted = np.arange(chunks * settings.actions_per_call).reshape(chunks, -1) < length
    return (counted | (settings.reward_level == "chunk")) * settings.max_episode_steps / length
