"""Makes a run one trial of a sweep that `wandb agent` runs. The agent speaks through environment variables."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import attrs

from registry.schema import TrainConfig

VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")

_MOVE_THE_SPLIT = ("seed", "data", "data.episodes", "data.exclude_episodes")


def as_trial(config: TrainConfig) -> TrainConfig:
    """The config with its wandb run's id in the name of its folder, since every trial gets the same command.

    A trial that is queued again keeps its id, and so continues in that folder.
    """
    sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    if not (sweep and run):
        return config
    from trainers.runs.run import named

    config = in_sweep(attrs.evolve(config, resume_or_start=not config.overwrite), sweep, swept_values() or None)
    if (config.exp_name or "").endswith(f"-{run}"):
        return config
    return named(config, f"{config.exp_name or sweep.rpartition('/')[2]}-{run}")


def in_sweep(config: TrainConfig, sweep: str, swept: Collection[str] | None) -> TrainConfig:
    """The config of a trial, which holds out the same data as the sweep's others. `swept` is None if it is unknown."""
    data: Any = config.data
    moves = swept is None or any(name.replace("-", "_") in _MOVE_THE_SPLIT for name in swept)
    if moves and hasattr(data, "split_seed") and data.split_seed is None and data.val_fraction:
        data = attrs.evolve(data, split_seed=0)
    return attrs.evolve(config, sweep=sweep, data=data)


def swept_values() -> dict[str, Any]:
    """What wandb will show as this trial's parameters. Some forms of the command line leave values out."""
    file = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if not (os.environ.get("WANDB_SWEEP_ID") and file and Path(file).is_file()):
        return {}
    from registry.sweep_file import read_yaml

    return {
        name: item["value"]
        for name, item in read_yaml(Path(file)).items()
        if isinstance(item, dict) and "value" in item
    }
