"""The normalisation statistics that come with a policy's weights."""

from pathlib import Path

import attrs

from registry.schema import RobotConfig
from robots import UserError, norm_stats
from trainers.checkpoint.folder import Checkpoint
from trainers.data import statistics
from trainers.data.chain import seen_robot
from trainers.data.statistics import Statistics
from trainers.models.lerobot import reading


def of_checkpoint(
    checkpoint: Checkpoint, config: RobotConfig, file: Path | None = None, *, fix: str = "--norm-stats FILE"
) -> Statistics:
    """The statistics in `file`, or those that the config names, or else the only ones that the checkpoint has."""
    if not (file or checkpoint.stats_files()) and reading.has_statistics(checkpoint.folder):
        return statistics.checked(reading.Folder.read(checkpoint.folder).statistics, config)
    is_its_own = file is None and checkpoint.origin is not None
    return statistics.read_fitting(file or _file_in(checkpoint, config, fix), config, was_trained_with=is_its_own)


def of_start(checkpoint: Checkpoint | None, config: RobotConfig, *, fetch: bool) -> Statistics | None:
    """The statistics of the starting weights, unless the config names others.

    Random weights have none, and need none.
    """
    in_bucket = (config.weight_loader.params_path or "").startswith(("gs://", "s3://"))  # only they were fetched
    if config.data.assets.assets_dir or in_bucket:
        borrowing = attrs.evolve(config, data=attrs.evolve(config.data, statistics="borrowed"))
        file = statistics.borrowed_file(borrowing, fetch=fetch)
        return statistics.read_fitting(file, borrowing) if file else None
    if checkpoint:
        return of_checkpoint(checkpoint, config, fix="--data.assets.assets-dir with a folder of them")
    robot = seen_robot(config.data)
    values = {"state": norm_stats.neutral(len(robot.state)), "actions": norm_stats.neutral(len(robot.actions))}
    return Statistics(values, norm_stats.to_bytes(values), Path(norm_stats.FILE_NAME))


def _file_in(checkpoint: Checkpoint, config: RobotConfig, fix: str) -> Path:
    name, files = statistics.asset_id(config.data), checkpoint.stats_files()
    if checkpoint.manifest or name in files:
        return checkpoint.stats_file(name)
    if len(files) == 1 and (checkpoint.origin or config.data.assets.asset_id is None):
        return next(iter(files.values()))
    choice = f"--data.assets.asset-id with one of {', '.join(files)}, or " if files else ""
    raise UserError(f"{checkpoint.folder} has no statistics for {name}. Pass {choice}{fix}.")
