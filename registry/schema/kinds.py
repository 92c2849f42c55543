"""A config is for a robot or for a language model. Code that handles only one says so by these types."""

from typing import TYPE_CHECKING, cast

import attrs

from registry.schema.algorithm import GRPO, Supervised
from registry.schema.data import LeRobotData
from registry.schema.fields import ConfigError
from registry.schema.language import CausalLM, Prompts
from registry.schema.model import RobotModel
from registry.schema.train import TrainConfig

if TYPE_CHECKING:

    @attrs.frozen(kw_only=True)
    class RobotConfig(TrainConfig):
        model: RobotModel
        data: LeRobotData
        algorithm: Supervised

    @attrs.frozen(kw_only=True)
    class LanguageConfig(TrainConfig):
        model: CausalLM
        data: Prompts
        algorithm: GRPO

else:
    RobotConfig = LanguageConfig = TrainConfig


def for_robots(config: TrainConfig) -> RobotConfig:
    if config.trains_language:
        raise ConfigError(f"{config.name} trains a language model, and this is for robot policies. Give one of those.")
    return cast(RobotConfig, config)


def for_language(config: TrainConfig) -> LanguageConfig:
    assert config.trains_language
    return cast(LanguageConfig, config)
