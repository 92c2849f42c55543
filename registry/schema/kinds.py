"""A config is for a robot or for a language model. Code that handles only some says so by these types."""

from typing import TYPE_CHECKING, cast

import attrs

from registry.schema.algorithm import GRPO, Supervised
from registry.schema.data import LeRobotData
from registry.schema.fields import ConfigError
from registry.schema.language import CausalLM, Prompts
from registry.schema.model import Pi0Family, RobotModel
from registry.schema.simulation import RobotGRPO
from registry.schema.train import TrainConfig

if TYPE_CHECKING:

    @attrs.frozen(kw_only=True)
    class RobotConfig(TrainConfig):
        model: RobotModel
        data: LeRobotData
        algorithm: Supervised | RobotGRPO

    @attrs.frozen(kw_only=True)
    class SupervisedConfig(RobotConfig):
        model: Pi0Family
        algorithm: Supervised

    @attrs.frozen(kw_only=True)
    class RobotGRPOConfig(RobotConfig):
        algorithm: RobotGRPO

    @attrs.frozen(kw_only=True)
    class LanguageConfig(TrainConfig):
        model: CausalLM
        data: Prompts
        algorithm: GRPO

else:
    RobotConfig = SupervisedConfig = RobotGRPOConfig = LanguageConfig = TrainConfig


def for_robots(config: TrainConfig) -> RobotConfig:
    if config.trains_language:
        raise ConfigError(f"{config.name} trains a language model, and this is for robot policies. Give one of those.")
    return cast(RobotConfig, config)


def for_imitation(config: TrainConfig) -> SupervisedConfig:
    assert isinstance(config.algorithm, Supervised)
    return cast(SupervisedConfig, config)


def for_robot_grpo(config: TrainConfig) -> RobotGRPOConfig:
    assert isinstance(config.algorithm, RobotGRPO)
    return cast(RobotGRPOConfig, config)


def for_language(config: TrainConfig) -> LanguageConfig:
    assert config.trains_language
    return cast(LanguageConfig, config)
