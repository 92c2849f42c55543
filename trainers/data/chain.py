"""The transforms that come before a model's own, and the prompts that they give it."""

import contextlib
from collections.abc import Iterable

import numpy as np

from registry import lookup
from registry.schema import EpisodeData
from registry.schema.data.transforms import name_of
from robots import DataError, Robot, transforms
from robots.datasets import Mixture
from robots.named import TRANSFORMS
from robots.randomness import generator

_DRAWS = 32


def own_steps(data: EpisodeData) -> list[transforms.Custom]:
    """The user's own transforms, each for the robot that the one before it gives."""
    assert data.robot is not None
    names, steps = [*map(name_of, data.transforms)], list[transforms.Custom]()
    if not TRANSFORMS.keys() >= set(names):  # their code comes from the user's files, never from a config
        lookup.load_user_configs()
    for name, item in zip(names, data.transforms, strict=True):
        robot = steps[-1].result if steps else data.robot
        steps.append(transforms.Custom.named(name, robot, None if isinstance(item, str) else item))
    return steps


def seen_robot(data: EpisodeData) -> Robot:
    """The robot as the model sees it: with the joints that the user's own transforms give."""
    assert data.robot is not None
    return steps[-1].result if (steps := own_steps(data)) else data.robot


def action_space(data: EpisodeData) -> transforms.Chain:
    """The transforms before normalisation: the user's own, and then conventions and deltas."""
    usual = transforms.action_space(
        seen_robot(data), adapt_to_pi=data.adapt_to_pi, delta=data.use_delta_joint_actions, delta_from=data.delta_from
    )
    arms, rotation = data.relative_poses, data.pose_rotation
    poses = [transforms.RelativePoses.of(seen_robot(data), rotation, arms)] if arms and rotation else []
    return transforms.Chain(*own_steps(data), *usual.steps, *poses)


def training_prompt(data: EpisodeData, task: str) -> str:
    """The prompt for a frame whose task is `task`. Empty if there is none."""
    choices = (task, data.default_prompt) if data.prompt_from_task else (data.default_prompt, task)
    return next((text for text in choices if text and text.strip()), "")


def model_prompts(settings: EpisodeData, data: Mixture) -> set[str]:
    """Every prompt that training will tokenise."""
    return rewritten(settings, {training_prompt(settings, task) for task in data.tasks}, data.datasets[0].state[0])


def rewritten(settings: EpisodeData, prompts: Iterable[str], state: np.ndarray) -> set[str]:
    """The prompts as the user's own transforms rewrite them. One that acts in training is tried several times."""
    if not (steps := own_steps(settings)):
        return set(prompts)
    samples, chain = [{"state": state, "prompt": text} for text in prompts], transforms.Chain(*steps)
    found = {chain.forward(sample)["prompt"] for sample in samples}
    for number in range(_DRAWS * any(step.acts_in_training for step in steps)):
        with contextlib.suppress(DataError):  # it may need the actions, which are not here
            found |= {chain.forward(sample, generator(0, "prompts", number))["prompt"] for sample in samples}
    return found
