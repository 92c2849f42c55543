"""The transforms that come before a model's own, and the prompts that they give it."""

from collections.abc import Iterable

import numpy as np

from registry import lookup
from registry.schema import EpisodeData
from robots import transforms
from robots.datasets import Mixture
from robots.named import TRANSFORMS


def action_space(data: EpisodeData) -> transforms.Chain:
    """The transforms before normalisation: the user's own, and then conventions and deltas."""
    assert data.robot is not None
    if not TRANSFORMS.keys() >= set(data.transforms):  # their code comes from the user's files, never from a config
        lookup.load_user_configs()
    own = [transforms.Custom.named(name, data.robot) for name in data.transforms]
    usual = transforms.action_space(
        data.robot, adapt_to_pi=data.adapt_to_pi, delta=data.use_delta_joint_actions, delta_from=data.delta_from
    )
    return transforms.Chain(*own, *usual.steps)


def training_prompt(data: EpisodeData, task: str) -> str:
    """The prompt for a frame whose task is `task`. Empty if there is none."""
    choices = (task, data.default_prompt) if data.prompt_from_task else (data.default_prompt, task)
    return next((text for text in choices if text and text.strip()), "")


def model_prompts(settings: EpisodeData, data: Mixture) -> set[str]:
    """Every prompt that training will tokenise."""
    return rewritten(settings, {training_prompt(settings, task) for task in data.tasks}, data.datasets[0].state[0])


def rewritten(settings: EpisodeData, prompts: Iterable[str], state: np.ndarray) -> set[str]:
    """The prompts as the user's own transforms rewrite them."""
    steps = action_space(settings)
    return {
        steps.forward({"state": state, "prompt": text})["prompt"] if settings.transforms else text for text in prompts
    }
