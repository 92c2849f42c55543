"""What an experiment is: named, typed configs. Plain data, with no framework behind it."""

from registry.command_line import cli
from registry.flat import fingerprint, flatten, with_values
from registry.lookup import get, names, register
from registry.overrides import override
from registry.schema import (
    GRPO,
    AdamW,
    Assets,
    Cameras,
    CausalLM,
    Cluster,
    ConfigError,
    ConstantSchedule,
    CosineSchedule,
    LeRobotData,
    OpenVLAOFTConfig,
    Pi0Config,
    Pi0FASTConfig,
    Prompts,
    RobotGRPO,
    RsqrtSchedule,
    Supervised,
    TrainConfig,
    WeightLoader,
)
from registry.serialization import from_dict, from_json, to_dict, to_json
from registry.shrink import tiny
from registry.sources import load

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
    "LeRobotData",
    "OpenVLAOFTConfig",
    "Pi0Config",
    "Pi0FASTConfig",
    "Prompts",
    "RobotGRPO",
    "RsqrtSchedule",
    "Supervised",
    "TrainConfig",
    "WeightLoader",
    "cli",
    "fingerprint",
    "flatten",
    "from_dict",
    "from_json",
    "get",
    "load",
    "names",
    "override",
    "register",
    "tiny",
    "to_dict",
    "to_json",
    "with_values",
]
