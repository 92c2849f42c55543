"""The frozen classes that a config is made of."""

from registry.schema.algorithm import GRPO, Supervised
from registry.schema.cluster import Cluster
from registry.schema.data import Assets, Cameras, LeRobotData
from registry.schema.fields import ConfigError
from registry.schema.kinds import (
    LanguageConfig,
    RobotConfig,
    RobotGRPOConfig,
    SupervisedConfig,
    for_imitation,
    for_language,
    for_robot_grpo,
    for_robots,
)
from registry.schema.language import CausalLM, Prompts
from registry.schema.model import OpenVLAOFTConfig, Pi0Config, Pi0Family, Pi0FASTConfig, RobotModel, WeightLoader
from registry.schema.optimization import AdamW, ConstantSchedule, CosineSchedule, RsqrtSchedule
from registry.schema.simulation import RobotGRPO
from registry.schema.train import TrainConfig

__all__ = [
    "GRPO",
    "AdamW",
    "Assets",
    "Cameras",
    "CausalLM",
    "Cluster",
    "ConfigError",
    "ConstantSchedule",
    "CosineSchedule",
    "LanguageConfig",
    "LeRobotData",
    "OpenVLAOFTConfig",
    "Pi0Config",
    "Pi0FASTConfig",
    "Pi0Family",
    "Prompts",
    "RobotConfig",
    "RobotGRPO",
    "RobotGRPOConfig",
    "RobotModel",
    "RsqrtSchedule",
    "Supervised",
    "SupervisedConfig",
    "TrainConfig",
    "WeightLoader",
    "for_imitation",
    "for_language",
    "for_robot_grpo",
    "for_robots",
]
