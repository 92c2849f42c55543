"""Runs experiments: training, checkpoints and inference.

The public names are imported on first use, so that commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainers._moved import MOVED

if TYPE_CHECKING:
    from trainers.algorithms.rl.rewards import register_reward
    from trainers.cli.eval import evaluate
    from trainers.data.interface import DataSource
    from trainers.data.statistics import compute_norm_stats
    from trainers.inference.policy import Policy, load_policy
    from trainers.launch import train
    from trainers.models.loading import load_model, read_params
    from trainers.runs.run import Run
    from trainers.studies.comparison import compare
    from trainers.studies.dataset import dataset

    FastModel: Any
    Model: Any
    OpenVLAModel: Any

__all__ = [
    "DataSource",
    "FastModel",
    "Model",
    "OpenVLAModel",
    "Policy",
    "Run",
    "compare",
    "compute_norm_stats",
    "dataset",
    "evaluate",
    "load_model",
    "load_policy",
    "read_params",
    "register_reward",
    "train",
]

_HOMES = {
    "DataSource": "data.interface",
    "FastModel": "models.pi0.model",
    "Model": "models.pi0.model",
    "OpenVLAModel": "models.openvla.model",
    "Policy": "inference.policy",
    "Run": "runs.run",
    "compare": "studies.comparison",
    "compute_norm_stats": "data.statistics",
    "dataset": "studies.dataset",
    "evaluate": "cli.eval",
    "load_model": "models.loading",
    "load_policy": "inference.policy",
    "read_params": "models.loading",
    "register_reward": "algorithms.rl.rewards",
    "train": "launch",
}


def __getattr__(name: str) -> Any:
    if name == "runs" or f"{__name__}.{name}" in MOVED:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
