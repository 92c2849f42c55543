"""How an experiment runs. The public functions are imported on first use, so that commands start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainers.checkpoint.folder import read_params
    from trainers.grpo.rewards import register_reward
    from trainers.launch import train
    from trainers.model import FastModel, Model, load_model
    from trainers.openvla.model import OpenVLAModel
    from trainers.policy import Policy, load_policy
    from trainers.run import Run
    from trainers.statistics import compute_norm_stats

__all__ = [
    "FastModel",
    "Model",
    "OpenVLAModel",
    "Policy",
    "Run",
    "compute_norm_stats",
    "load_model",
    "load_policy",
    "read_params",
    "register_reward",
    "train",
]

_HOMES = {
    "FastModel": "model",
    "Model": "model",
    "OpenVLAModel": "openvla.model",
    "Policy": "policy",
    "Run": "run",
    "compute_norm_stats": "statistics",
    "load_model": "model",
    "load_policy": "policy",
    "read_params": "checkpoint.folder",
    "register_reward": "grpo.rewards",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
