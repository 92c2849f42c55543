"""The frozen classes that a config is made of."""

from registry.schema.algorithms.grpo import GRPO
from registry.schema.algorithms.interface import AlgorithmConfig
from registry.schema.algorithms.ppo import PPO
from registry.schema.algorithms.robot_grpo import RobotGRPO
from registry.schema.algorithms.supervised import Supervised
from registry.schema.algorithms.variants import DAPO, GSPO
from registry.schema.cluster import Cluster
from registry.schema.data.episodes import Assets, EpisodeData
from registry.schema.data.interface import DataConfig
from registry.schema.data.lerobot import Cameras, LeRobotData
from registry.schema.data.prompts import Prompts
from registry.schema.fields import ConfigError, operational, setting
from registry.schema.kinds import kind
from registry.schema.models.act import ACTConfig
from registry.schema.models.causal_lm import CausalLM
from registry.schema.models.interface import ModelConfig, PolicyConfig
from registry.schema.models.module import ModuleConfig
from registry.schema.models.openvla import OpenVLAOFTConfig
from registry.schema.models.pi0 import Pi0Config, Pi0Family, Pi0FASTConfig
from registry.schema.narrowed import LanguageConfig, RobotConfig, RobotGRPOConfig, SupervisedConfig, for_robots
from registry.schema.optimization import AdamW, ConstantSchedule, CosineSchedule, RsqrtSchedule, Schedule
from registry.schema.train import TrainConfig
from registry.schema.weights import WeightLoader

__all__ = [
    "DAPO",
    "GRPO",
    "GSPO",
    "PPO",
    "ACTConfig",
    "AdamW",
    "AlgorithmConfig",
    "Assets",
    "Cameras",
    "CausalLM",
    "Cluster",
    "ConfigError",
    "ConstantSchedule",
    "CosineSchedule",
    "DataConfig",
    "EpisodeData",
    "LanguageConfig",
    "LeRobotData",
    "ModelConfig",
    "ModuleConfig",
    "OpenVLAOFTConfig",
    "Pi0Config",
    "Pi0FASTConfig",
    "Pi0Family",
    "PolicyConfig",
    "Prompts",
    "RobotConfig",
    "RobotGRPO",
    "RobotGRPOConfig",
    "RsqrtSchedule",
    "Schedule",
    "Supervised",
    "SupervisedConfig",
    "TrainConfig",
    "WeightLoader",
    "for_robots",
    "kind",
    "operational",
    "setting",
]
