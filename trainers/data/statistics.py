"""Which normalisation statistics a config uses, and computing them when they are its own."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

import attrs
import numpy as np

from registry import places
from registry.schema import ConfigError, EpisodeData, RobotConfig, TrainConfig, for_robots
from robots import Robot, norm_stats
from robots.datasets import Mixture, compute
from robots.errors import DataError, Findings, abridged
from robots.norm_stats import origin, ranges
from robots.norm_stats.summary import Measured
from trainers.checkpoint import names
from trainers.checkpoint.folder import Checkpoint, check_if_recorded, stats_files
from trainers.checkpoint.store import CheckpointError
from trainers.data.chain import action_space, seen_robot
from trainers.data.recordings import dataset_name, open_or_raise, written_out
from trainers.data.split import training_part
from trainers.system import assets

log = logging.getLogger(__name__)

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

    `config` has the robot filled in, and `data` lacks the held-out episodes. `measured` is before flat dimensions were
    widened.
    """

    statistics: Statistics
    measured: Mapping[str, Measured]
    config: RobotConfig
    data: Mixture

    @property
    def robot(self) -> Robot:
        """The robot whose joints the statistics describe."""
        return seen_robot(self.config.data)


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
        computed = _compute(config, training_part(config, data), max_frames, _own_file(config))
        if is_borrowed(config.data):
            source = f"{borrowed_from(config)}/{asset_id(config.data)}/{norm_stats.FILE_NAME}"
            log.info("train uses the borrowed %s. Pass %s to use the new file.", source, _USE_FRESH)
        else:
            log.info("train uses that file.")
    return computed


def borrowed_file(config: RobotConfig, *, fetch: bool) -> Path | None:
    """The file of the statistics that the config borrows. None if it has yet to be downloaded and `fetch` is off."""
    source, name = borrowed_from(config), asset_id(config.data)
    try:
        folder = assets.resolve(source, fetch=fetch, inside=name)
    except assets.AssetError as error:
        if source.startswith("hf://") and source.endswith("/assets"):  # RLinf's repositories lack that level
            with contextlib.suppress(assets.AssetError):
                folder = assets.resolve(source.removesuffix("/assets"), fetch=fetch, inside=name)
                return folder and folder / norm_stats.FILE_NAME
        others = stats_files(Path(source).expanduser())
        is_unnamed = not (config.data.assets.asset_id or (config.data.robot and config.data.robot.asset_id))
        if is_unnamed and len(namesakes := [own for own in others if Path(own).name == name] or [*others]) == 1:
            return others[namesakes[0]]
        choice = f" Pass --data.assets.asset-id with one of {abridged([*others], 20)}." * bool(others)
        raise assets.AssetError(
            f"{error}{choice} To compute statistics from the dataset, pass {_USE_FRESH}."
        ) from error
    return folder and folder / norm_stats.FILE_NAME


def own(config: RobotConfig, data: Mixture, *, compute_missing: bool) -> Statistics | None:
    """The statistics under `assets_base_dir`. Those that were computed from other data or settings count as missing.

    A sweep's trial computes its own into a folder that is named after what decides them.
    """
    data, usual = training_part(config, data), _own_file(config)
    fingerprint = _fingerprint(config, data)
    paths = [usual, usual.parent.with_name(f"{usual.parent.name}-{fingerprint[:8]}") / usual.name][
        : 1 + bool(config.sweep)
    ]
    for path in filter(Path.is_file, paths):
        found = _read(path)
        if (computed_from := origin.of(path, found.values)) is None:
            log.info("%s was written or edited by hand, so it is used as it is.", path)
            return checked(found, config, data)
        if computed_from == fingerprint:
            return checked(found, config)
    return _compute(config, data, None, paths[-1], must_write=False).statistics if compute_missing else None


def read_fitting(
    path: Path, config: RobotConfig, data: Mixture | None = None, *, was_trained_with: bool = False
) -> Statistics:
    """Read a `norm_stats.json`, and put it through `checked`."""
    return checked(_read(path), config, data, was_trained_with=was_trained_with)


def _read(path: Path) -> Statistics:
    while True:  # another launch may replace the file between the two readings
        values, content = norm_stats.read_norm_stats(path), path.read_bytes()
        if norm_stats.to_bytes(norm_stats.read_norm_stats(path)) == norm_stats.to_bytes(values):
            return Statistics(values, content, path)


def checked(
    statistics: Statistics, config: RobotConfig, data: Mixture | None = None, *, was_trained_with: bool = False
) -> Statistics:
    """The one check of all statistics that are read: against their checksum, the robot, the model, and any `data`.

    Args:
        was_trained_with: Whether a run of ours has trained with them. Its weights need them as they are, so
            impossible values are then only a warning.
    """
    if statistics.file.is_file():
        check_if_recorded(statistics.file)
    if config.data.robot is None:
        return statistics
    file, robot, quantiles = statistics.file, seen_robot(config.data), config.model.uses_quantiles
    stats, findings = statistics.values, Findings(DataError)
    fix = f"Pass {_USE_FRESH}." if is_borrowed(config.data) else "Run compute-norm-stats."
    for key in stats:
        if (width := len(stats[key].mean)) < (needed := len(getattr(robot, key))):
            findings.add(f"{file} describes {width} values of {key!r}, and the robot has {needed}. {fix}")
    if quantiles and any(value.q01 is None or value.q99 is None for value in stats.values()):
        findings.add(f"{file} has no quantiles, which {config.model.title} normalises by. {fix}")
    findings.raise_if_any()

    if joints := _joint_names({key: ranges.is_disordered(value) for key, value in stats.items()}, robot):
        problem = f"{file} has a q01 above its q99, or a deviation below 0, in {joints}. That flips their sign."
        if not was_trained_with:
            raise DataError(f"{problem} {fix}")
        log.warning("%s", problem)
    if quantiles and (joints := _joint_names({key: ranges.has_collapsed(own) for key, own in stats.items()}, robot)):
        log.warning(
            "%s has no range between q01 and q99 in %s, so any movement there is magnified vastly.", file, joints
        )
    if data:
        _compare_with_data(statistics, config, data, fix="" if was_trained_with else f" Or else: {fix}")
    return statistics


def _compare_with_data(statistics: Statistics, config: RobotConfig, data: Mixture, fix: str) -> None:
    """Warn of the joints on which the statistics miss this data."""
    measured = compute.compute(data, action_space(config.data), config.model.action_horizon, _FRAMES_TO_COMPARE)
    stats, quantiles = statistics.values, config.model.uses_quantiles
    far = {key: ranges.is_far_outside(measured[key], stats[key], quantiles=quantiles) for key in measured}
    advice = f"Check units, signs and the order of joints.{fix}"
    if joints := _joint_names(far, seen_robot(config.data)):
        log.warning("The data lies far outside the range of %s in %s. %s", statistics.file, joints, advice)
    if narrow := [key for key in measured if ranges.is_lost_inside(measured[key], stats[key], quantiles=quantiles)]:
        log.warning(
            "The data fills a sliver of the range of %s in its %s. %s", statistics.file, " and ".join(narrow), advice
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


def borrowed_from(config: RobotConfig) -> str:
    """The folder that the config names, or else the assets of the checkpoint that it starts from."""
    if config.data.assets.assets_dir:
        return places.located(config.data.assets.assets_dir)
    if config.weight_loader.params_path is None:
        raise ConfigError(
            f"There is nothing to borrow statistics from. Pass --data.assets.assets-dir, or {_USE_FRESH}."
        )
    weights = names.of_start(config)
    if (local := Path(weights).expanduser()).exists():
        with contextlib.suppress(CheckpointError):  # which the check of the weights reports
            if file := Checkpoint(local).stats_files().get(name := asset_id(config.data)):
                return str(file.parents[len(Path(name).parts)])
    return f"{'hf://' * assets.is_hub_id(weights)}{weights.rstrip('/').removesuffix('/params')}/assets"


def _own_file(config: RobotConfig) -> Path:
    name = asset_id(attrs.evolve(config.data, statistics="fresh"))
    return places.output(config.assets_base_dir, config.name, name, norm_stats.FILE_NAME)


def _compute(
    config: RobotConfig, data: Mixture, max_frames: int | None, path: Path, *, must_write: bool = True
) -> Computed:
    measured = compute.compute(data, action_space(config.data), config.model.action_horizon, max_frames)
    values = {key: ranges.widened(found) for key, found in measured.items()}
    statistics = Statistics(values, norm_stats.to_bytes(values), path)
    try:
        origin.write(path, values, _fingerprint(config, data))
    except OSError as error:
        if must_write:
            raise DataError(f"Cannot write {path}: {error.strerror}. Pass another --assets-base-dir.") from error
        log.warning("Cannot write %s: %s. The statistics are kept only in the checkpoints.", path, error.strerror)
    else:
        log.info("Computed statistics over %d frames, and wrote %s.", min(len(data), max_frames or len(data)), path)
    if joints := _joint_names({key: ranges.is_flat(found) for key, found in measured.items()}, seen_robot(config.data)):
        log.warning("These are constant or almost constant, so their range was widened: %s.", joints)
    return Computed(statistics, measured, config, data)


def _joint_names(marked: Mapping[str, np.ndarray], robot: Robot) -> str:
    """The marked joints of the state and the actions, in words. Dimensions past the robot's are padding."""
    found = {
        key: [joint.name for joint, is_marked in zip(getattr(robot, key), marks, strict=False) if is_marked]
        for key, marks in marked.items()
    }
    return "; ".join(f"{key} {', '.join(own)}" for key, own in found.items() if own)


def _fingerprint(config: RobotConfig, data: Mixture) -> str:
    """A hash of all that decides the statistics. It is stored, so a new setting may enter it only when it is set."""
    settings = (action_space(config.data).steps, config.model.action_horizon, *(config.data.delta_from or ()))
    return compute.fingerprint(data, settings)
