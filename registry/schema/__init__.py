"""The frozen classes that a config is made of."""

from registry.schema.algorithm import Supervised
from registry.schema.cluster import Cluster
from registry.schema.data import Assets, Cameras, LeRobotData
from registry.schema.fields import ConfigError
from registry.schema.model import Pi0Config, WeightLoader
from registry.schema.optimization import AdamW, CosineSchedule, RsqrtSchedule
from registry.schema.train import TrainConfig

__all__ = [
    "AdamW",
    "Assets",
    "Cameras",
    "Cluster",
    "ConfigError",
    "CosineSchedule",
    "LeRobotData",
    "Pi0Config",
    "RsqrtSchedule",
    "Supervised",
    "TrainConfig",
    "WeightLoader",
]
