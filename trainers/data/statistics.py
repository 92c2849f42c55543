"""Which normalisation statistics a config uses, and computing them when they are its own."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import numpy as np

from registry.schema import ConfigError, EpisodeData, RobotConfig, TrainConfig, for_robots
from robots import Robot, norm_stats
from robots.datasets import Mixture, compute
from robots.errors import DataError, Findings
from robots.files import read_json, write_bytes, write_json
from robots.norm_stats import ranges
from robots.norm_stats.summary import Measured
from trainers.checkpoint.folder import Checkpoint
from trainers.checkpoint.store import CheckpointError
from trainers.data.chain import action_space
from trainers.data.recordings import dataset_name, open_or_raise, written_out
from trainers.system import assets

log = logging.getLogger(__name__)

_ORIGIN = "norm_stats.origin.json"  # beside the statistics, so that openpi still reads those
_USE_FRESH = "--data.statistics fresh"
_FRAMES_TO_COMPARE = 20_000


@attrs.frozen
class Statistics:
    """Normalisation statistics, and the file that they were read from.

    `content` is that file as it was, even if it changes later.
    """

    values: norm_stats.NormStats
    content: bytes
    file: Path


@attrs.frozen
class Computed:
    """Statistics that were just computed.

    `config` has the robot filled in. `measured` is before flat dimensions were widened.
    """

    statistics: Statistics
    measured: Mapping[str, Measured]
    config: RobotConfig
    data: Mixture


def is_borrowed(data: EpisodeData) -> bool:
    return data.statistics == "borrowed" or (data.statistics == "auto" and data.assets.assets_dir is not None)


def asset_id(data: EpisodeData) -> str:
    if not is_borrowed(data):
        return (None if data.assets.assets_dir else data.assets.asset_id) or dataset_name(data)
    return data.assets.asset_id or (data.robot.asset_id if data.robot else None) or dataset_name(data)


def compute_norm_stats(config: TrainConfig, *, max_frames: int | None = None) -> Path:
    """Compute the statistics of the config's data, and return the file that they were written to."""
    return compute_for(config, max_frames).statistics.file


def compute_for(config: TrainConfig, max_frames: int | None) -> Computed:
    from trainers.system import console  # `trainbook show` should not wait for rich

    config = for_robots(config)
    with console.transcript():
        config = written_out(config, data := open_or_raise(config, needs_pictures=False))
        computed = _compute(config, data, max_frames)
        if is_borrowed(config.data):
            source = f"{_borrowed_from(config)}/{asset_id(config.data)}/{norm_stats.FILE_NAME}"
            log.info("train uses the borrowed %s. Pass %s to use the new file.", source, _USE_FRESH)
        else:
            log.info("train uses that file.")
    return computed


def borrowed_file(config: RobotConfig, *, fetch: bool) -> Path | None:
    try:
        folder = assets.resolve(_borrowed_from(config), fetch=fetch, inside=asset_id(config.data))
    except assets.AssetError as error:
        raise assets.AssetError(f"{error} To compute statistics from the dataset, pass {_USE_FRESH}.") from error
    return folder and folder / norm_stats.FILE_NAME


def own(config: RobotConfig, data: Mixture, *, compute_missing: bool) -> Statistics | None:
    """The statistics under `assets_base_dir`.

    Statistics that were computed from other data or settings count as missing.
    """
    if (path := _own_file(config)).is_file() and not _is_stale(
        found := read_fitting(path, config, check=False), config, data
    ):
        return _checked(found, config)
    return _compute(config, data, None, must_write=False).statistics if compute_missing else None


def read_fitting(path: Path, config: RobotConfig, *, check: bool = True) -> Statistics:
    """Read statistics, and check that they cover the config's robot in the way that its model needs."""
    found = Statistics(norm_stats.read_norm_stats(path), path.read_bytes(), path)
    return _checked(found, config) if check else found


def compare_with_data(statistics: Statistics, config: RobotConfig, data: Mixture) -> None:
    """Warn of the joints on which statistics from elsewhere miss this data."""
    measured = compute.compute(data, action_space(config.data), config.model.action_horizon, _FRAMES_TO_COMPARE)
    far = {key: ranges.is_far_outside(measured[key], statistics.values[key]) for key in measured}
    if joints := "; ".join(_joint_names(far, data.robot)):
        log.warning(
            "The data lies far outside the range of %s in %s. Check units, signs and the order of joints, or pass %s.",
            *(statistics.file, joints, _USE_FRESH),
        )


def sample_values(computed: Computed) -> dict[str, np.ndarray]:
    """Some of the values that the statistics describe, as [values, width], in the mixture's proportions."""
    config, data = computed.config, computed.data
    fewest = min(len(dataset) / weight for dataset, weight in zip(data.datasets, data.weights, strict=True))
    blocks = [
        block
        for dataset, weight in zip(data.datasets, data.weights, strict=True)
        for rows in [compute.chosen_rows(dataset, weight, min(5_000, round(fewest)))]
        for block in compute.transformed(dataset, rows, action_space(config.data), config.model.action_horizon)
    ]
    return {key: np.concatenate([block[key] for block in blocks]) for key in computed.measured}


def _borrowed_from(config: RobotConfig) -> str:
    """The folder that the config names, or else the assets of the checkpoint that it starts from."""
    weights = config.weight_loader.params_path
    if config.data.assets.assets_dir:
        return config.data.assets.assets_dir
    if weights is None:
        raise ConfigError(
            f"There is nothing to borrow statistics from. Pass --data.assets.assets-dir, or {_USE_FRESH}."
        )
    weights = assets.at_revision(weights, config.weight_loader.revision)
    if (local := Path(weights).expanduser()).exists():
        with contextlib.suppress(CheckpointError):  # which the check of the weights reports
            if file := Checkpoint(local).stats_files().get(name := asset_id(config.data)):
                return str(file.parents[len(Path(name).parts)])
    return f"{'hf://' * assets.is_hub_id(weights)}{weights.rstrip('/').removesuffix('/params')}/assets"


def _checked(statistics: Statistics, config: RobotConfig) -> Statistics:
    stats, robot, findings = statistics.values, config.data.robot, Findings(DataError)
    fix = f"Pass {_USE_FRESH}." if is_borrowed(config.data) else "Run compute-norm-stats."
    for key, joints in (("state", robot.state), ("actions", robot.actions)) if robot else ():
        if (width := len(stats[key].mean)) < len(joints):
            findings.add(
                f"{statistics.file} describes {width} values of {key!r}, and the robot has {len(joints)}. {fix}"
            )
    if config.model.uses_quantiles and any(value.q01 is None or value.q99 is None for value in stats.values()):
        findings.add(f"{statistics.file} has no quantiles, which {config.model.title} normalises by. {fix}")
    findings.raise_if_any()
    return statistics


def _own_file(config: RobotConfig) -> Path:
    name = asset_id(attrs.evolve(config.data, statistics="fresh"))
    return Path(config.assets_base_dir).expanduser() / config.name / name / norm_stats.FILE_NAME


def _compute(config: RobotConfig, data: Mixture, max_frames: int | None, *, must_write: bool = True) -> Computed:
    measured = compute.compute(data, action_space(config.data), config.model.action_horizon, max_frames)
    values, path = {key: ranges.widened(found) for key, found in measured.items()}, _own_file(config)
    statistics = Statistics(values, norm_stats.to_bytes(values), path)
    try:
        write_bytes(path, statistics.content)
        write_json(path.with_name(_ORIGIN), _origin(statistics, config, data))
    except OSError as error:
        if must_write:
            raise DataError(f"Cannot write {path}: {error.strerror}. Pass another --assets-base-dir.") from error
        log.warning("Cannot write %s: %s. The statistics are kept only in the checkpoints.", path, error.strerror)
    else:
        log.info("Computed statistics over %d frames, and wrote %s.", min(len(data), max_frames or len(data)), path)
    if joints := "; ".join(_joint_names({key: ranges.is_flat(found) for key, found in measured.items()}, data.robot)):
        log.warning("These are constant or almost constant, so their range was widened: %s.", joints)
    return Computed(statistics, measured, config, data)


def _joint_names(marked: Mapping[str, np.ndarray], robot: Robot) -> Iterator[str]:
    for key, joints in (("state", robot.state), ("actions", robot.actions)):
        if marked[key].any():
            yield f"{key} {', '.join(joints[index].name for index in np.flatnonzero(marked[key]))}"


def _origin(statistics: Statistics, config: RobotConfig, data: Mixture) -> dict[str, str]:
    return {
        "sha256": hashlib.sha256(statistics.content).hexdigest(),
        "fingerprint": compute.fingerprint(data, (action_space(config.data).steps, config.model.action_horizon)),
    }


def _is_stale(statistics: Statistics, config: RobotConfig, data: Mixture) -> bool:
    """Whether we computed the file from other data or settings.

    A file that somebody else wrote or edited is never stale.
    """
    if not (origin := statistics.file.with_name(_ORIGIN)).is_file():
        return False
    recorded, current = read_json(origin), _origin(statistics, config, data)
    return recorded.get("sha256") == current["sha256"] and recorded.get("fingerprint") != current["fingerprint"]
