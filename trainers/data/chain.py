"""A config's tokenizer and prompts, and the chain of transforms that leads to its model."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from registry import lookup
from registry.schema import ConfigError, LeRobotData, OpenVLAOFTConfig, Pi0Config, RobotConfig, RobotModel
from registry.schema.model import BYTE_TOKENIZER
from robots import transforms
from robots.datasets import Mixture
from robots.norm_stats import NormStats
from robots.tokenizers import ByteTokenizer, SentencePieceTokenizer, Tokenizer
from robots.transforms import custom
from robots.transforms.fast import FastTokenizer
from trainers.checkpoint.folder import Checkpoint
from trainers.system import assets


def open_tokenizer(model: RobotModel, *, fetch: bool) -> Tokenizer | None:
    if model.tokenizer is None:
        raise ConfigError("The weights have no tokenizer.model beside them. Pass --model.tokenizer with Llama-2's.")
    if model.tokenizer == BYTE_TOKENIZER:
        return ByteTokenizer()
    names_file = model.tokenizer.endswith(".model") or Path(model.tokenizer).expanduser().is_file()
    path = assets.resolve(model.tokenizer, fetch=fetch, inside="" if names_file else "tokenizer.model")
    return SentencePieceTokenizer(path) if path else None


def tokenizer_for(checkpoint: Checkpoint | None, model: RobotModel, *, fetch: bool) -> Tokenizer | None:
    """The one that the weights were trained with, if they carry it. A published OpenVLA-OFT's can be overruled."""
    is_named = isinstance(model, OpenVLAOFTConfig) and model.tokenizer not in (None, BYTE_TOKENIZER)
    if is_named and checkpoint and not checkpoint.manifest:
        return open_tokenizer(model, fetch=fetch)
    return (checkpoint and checkpoint.tokenizer) or open_tokenizer(model, fetch=fetch)


def action_space(data: LeRobotData) -> transforms.Chain:
    """The steps before normalisation: the user's own, and then conventions and deltas."""
    assert data.robot is not None
    check_transforms(data)
    own = [transforms.Custom.named(name, data.robot) for name in data.transforms]
    usual = transforms.action_space(data.robot, adapt_to_pi=data.adapt_to_pi, delta=data.use_delta_joint_actions)
    return transforms.Chain(*own, *usual.steps)


def check_transforms(data: LeRobotData) -> None:
    """A config only names its transforms. Their code comes from the files that the user lists, never from it."""
    for name in data.transforms:
        if not custom.is_registered(name):
            lookup.load_user_configs()
        custom.registered(name)


def prompt_step(model: RobotModel, tokenizer: Tokenizer) -> transforms.TokenizePrompt:
    if isinstance(model, OpenVLAOFTConfig):
        return transforms.TokenizeQuestion(tokenizer, model.max_token_len)
    if not isinstance(model, Pi0Config):
        return transforms.TokenizeFastPrompt(tokenizer, model.max_token_len)
    return transforms.TokenizePrompt(
        tokenizer, model.max_token_len, with_state=model.pi05 and model.discrete_state_input
    )


def prompt_room(config: RobotConfig, prompts: Iterable[str], tokenizer: Tokenizer) -> int:
    """The most tokens that any of the prompts can take."""
    assert config.data.robot is not None
    step, width = prompt_step(config.model, tokenizer), len(config.data.robot.state)
    return min(step.length, max(step.most_tokens(prompt, width) for prompt in prompts))


def model_chain(config: RobotConfig, stats: NormStats, tokenizer: Tokenizer) -> transforms.Chain:
    """The steps that training and serving share. A dataset's row goes in as it is; a request, after `ReadRequest`."""
    model = config.model
    if isinstance(model, OpenVLAOFTConfig):
        assert config.data.robot is not None
        return transforms.Chain(
            action_space(config.data),
            transforms.SwitchGrippers(config.data.robot),
            transforms.Normalize(stats, quantiles=True, epsilon=1e-8),
            transforms.DefaultPrompt(config.data.default_prompt),
            transforms.OnlyBaseCamera(model.image_size),
            prompt_step(model, tokenizer),
        )
    shared = (
        action_space(config.data),
        transforms.Normalize(stats, quantiles=model.uses_quantiles),
        transforms.DefaultPrompt(config.data.default_prompt),
        transforms.Resize(model.image_size),
        prompt_step(model, tokenizer),
    )
    if isinstance(model, Pi0Config):
        return transforms.Chain(*shared, transforms.Pad(model.action_dim))
    assert isinstance(tokenizer, FastTokenizer)
    return transforms.Chain(
        *shared,
        transforms.EveryCamera(model.camera_names, model.image_size),
        transforms.TokenizeActions(tokenizer, (model.action_horizon, model.action_dim)),
    )


def training_prompt(data: LeRobotData, task: str) -> str:
    """The prompt for a frame whose task is `task`. Empty if there is none."""
    choices = (task, data.default_prompt) if data.prompt_from_task else (data.default_prompt, task)
    return next((text for text in choices if text and text.strip()), "")


def model_prompts(settings: LeRobotData, data: Mixture) -> set[str]:
    """Every prompt that training will tokenise."""
    return rewritten(settings, {training_prompt(settings, task) for task in data.tasks}, data.datasets[0].state[0])


def rewritten(settings: LeRobotData, prompts: Iterable[str], state: np.ndarray) -> set[str]:
    """As the user's own transforms leave them."""
    steps = action_space(settings)
    return {
        steps.forward({"state": state, "prompt": text})["prompt"] if settings.transforms else text for text in prompts
    }
