"""The frozen classes that a config is made of."""

from registry.schema.algorithm import GRPO, Supervised
from registry.schema.cluster import Cluster
from registry.schema.data import Assets, Cameras, LeRobotData
from registry.schema.fields import ConfigError
from registry.schema.kinds import LanguageConfig, RobotConfig, for_language, for_robots
from registry.schema.language import CausalLM, Prompts
from registry.schema.model import Pi0Config, Pi0FASTConfig, RobotModel, WeightLoader
from registry.schema.optimization import AdamW, ConstantSchedule, CosineSchedule, RsqrtSchedule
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
    "Pi0Config",
    "Pi0FASTConfig",
    "Prompts",
    "RobotConfig",
    "RobotModel",
    "RsqrtSchedule",
    "Supervised",
    "TrainConfig",
    "WeightLoader",
    "for_language",
    "for_robots",
]
