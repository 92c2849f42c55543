"""Which normalisation statistics a config uses, and computing them when they are its own."""

import hashlib
import logging
from pathlib import Path

from registry.schema import LeRobotData, TrainConfig
from robots import norm_stats
from robots.datasets import Dataset
from robots.errors import DataError, Findings
from robots.files import read_json, write_bytes, write_json
from robots.norm_stats import compute
from trainers import assets, console
from trainers.data import action_space, dataset_name, open_dataset, with_layout

log = logging.getLogger(__name__)

_ORIGIN = "norm_stats.origin.json"  # beside the statistics, so that openpi still reads those
_COMPUTE_INSTEAD = "--data.assets.assets-dir None --data.assets.asset-id None"


def asset_id(data: LeRobotData) -> str:
    return data.assets.asset_id or dataset_name(data)


def compute_norm_stats(config: TrainConfig) -> Path:
    """Compute the statistics of the config's dataset, and return the file that they were written to."""
    with console.transcript():
        dataset = open_dataset(config, fetch=True)
        assert dataset is not None
        config = with_layout(config, dataset.layout)
        borrowed = config.data.assets.assets_dir
        path = _own_file(config, dataset_name(config.data) if borrowed else asset_id(config.data))
        _compute(config, dataset, path)
        if borrowed:
            log.info(
                "%s trains with those of %s. To use the new ones, pass %s.", config.name, borrowed, _COMPUTE_INSTEAD
            )
    return path


def borrowed_file(data: LeRobotData, *, fetch: bool) -> Path | None:
    assert data.assets.assets_dir is not None
    try:
        folder = assets.resolve(data.assets.assets_dir, fetch=fetch, inside=asset_id(data))
    except assets.AssetError as error:
        raise assets.AssetError(f"{error} To compute statistics from the dataset, pass {_COMPUTE_INSTEAD}.") from error
    return folder and folder / norm_stats.FILE_NAME


def own_file(config: TrainConfig, dataset: Dataset, *, compute_missing: bool) -> Path | None:
    """The statistics under `assets_base_dir`. Ones that we computed from other data or settings count as missing."""
    path = _own_file(config, asset_id(config.data))
    if path.is_file() and not _is_stale(path, config, dataset):
        return path
    if not compute_missing:
        return None
    _compute(config, dataset, path)
    return path


def read_fitting(path: Path, config: TrainConfig) -> norm_stats.NormStats:
    """Read statistics, and check that they cover the config's robot in the way that its model needs."""
    stats, robot, findings = norm_stats.read_norm_stats(path), config.data.robot, Findings(DataError)
    fix = f"Run compute-norm-stats, and pass {_COMPUTE_INSTEAD}."
    for key, joints in (("state", robot.state), ("actions", robot.actions)) if robot else ():
        if (width := len(stats[key].mean)) < len(joints):
            findings.add(f"{path} describes {width} values of {key!r}, and the robot has {len(joints)}. {fix}")
    if config.model.pi05 and any(value.q01 is None or value.q99 is None for value in stats.values()):
        findings.add(f"{path} has no quantiles, which pi0.5 normalises by. {fix}")
    findings.raise_if_any()
    return stats


def _own_file(config: TrainConfig, name: str) -> Path:
    return Path(config.assets_base_dir).expanduser() / config.name / name / norm_stats.FILE_NAME


def _compute(config: TrainConfig, dataset: Dataset, path: Path) -> None:
    content = norm_stats.to_bytes(compute.compute(dataset, action_space(config.data), config.model.action_horizon))
    write_bytes(path, content)
    write_json(path.with_name(_ORIGIN), _origin(content, config, dataset))
    log.info("Computed statistics over %d frames, and wrote %s.", len(dataset), path)


def _origin(content: bytes, config: TrainConfig, dataset: Dataset) -> dict[str, str]:
    return {
        "sha256": hashlib.sha256(content).hexdigest(),
        "fingerprint": compute.fingerprint(dataset, (action_space(config.data).steps, config.model.action_horizon)),
    }


def _is_stale(path: Path, config: TrainConfig, dataset: Dataset) -> bool:
    """A file that somebody else wrote or edited is theirs, and is never replaced."""
    if not path.with_name(_ORIGIN).is_file():
        return False
    recorded, current = read_json(path.with_name(_ORIGIN)), _origin(path.read_bytes(), config, dataset)
    return recorded.get("sha256") == current["sha256"] and recorded.get("fingerprint") != current["fingerprint"]
