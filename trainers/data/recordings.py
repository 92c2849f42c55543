"""A config's recordings, opened by its source and joined into a mixture."""

import contextlib
import functools
from pathlib import Path
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from registry import places
from registry.schema import EpisodeData, RobotConfig
from registry.schema.data.interface import BUILTIN
from registry.user_code import blaming
from robots import SLOTS, Camera, Robot, deltas, transforms
from robots.datasets import Episodes, Mixture, compute
from robots.errors import DataError, Findings
from robots.norm_stats import NormStats
from trainers.core.search import Search
from trainers.data.chain import action_space, model_prompts, seen_robot, training_prompt
from trainers.data.interface import DataSource, DataSpec, Drawn, source_of
from trainers.data.split import training_part
from trainers.system.assets.sources import looks_like_hub_id

Config = TypeVar("Config", bound=RobotConfig)


def open_data(search: Search, config: RobotConfig) -> Mixture | None:
    """Open and check the config's recordings. If problems go into `search`, the result is only good for more checks.

    Returns:
        None if one cannot be opened, or has yet to be downloaded or made and the search may not fetch.
    """
    data, findings, source = config.data, search.findings, source_of(config)
    recordings = data.recordings
    if data.weights and len(data.weights) != len(recordings):
        findings.add(
            f"There are {len(recordings)} datasets and {len(data.weights)} weights. Pass --data.weights with one each."
        )
    datasets: list[Episodes] = []
    is_users = data.registered.is_users(data.type)
    blamed = functools.partial(blaming, f"The source of {data.type!r}") if is_users else contextlib.nullcontext
    for own in recordings:
        own = attrs.evolve(own, repo_id=own.repo_id and places.located(own.repo_id))
        if datasets and data.robot is None:
            own = attrs.evolve(own, robot=_with_every_slot(datasets[0].robot))
        with findings.check(), blamed():
            problems = len(findings.problems)
            if (dataset := source.open(search, attrs.evolve(config, data=own))) is not None:
                is_sound = len(findings.problems) == problems
                datasets.append(_checked(dataset, source, own, search) if is_sound else cast(Episodes, dataset))
    if len(datasets) < len(recordings):
        return None
    return Mixture(datasets, data.weights if len(data.weights) == len(datasets) else ())


def open_or_raise(config: RobotConfig, **options: Any) -> Mixture:
    """The config's recordings, outside of preflight. What is missing is downloaded. `options` are a `Search`'s."""
    search = Search(fetch=True, findings=Findings(DataError), **options)
    data = open_data(search, config)
    search.findings.raise_if_any()
    assert data is not None
    return data


def as_begun(config: Config, earlier: EpisodeData) -> Config:
    """The config of a resumed run whose `data` section was `earlier`.

    Joints and cameras are not matched again, so that a release which matches them otherwise changes no run halfway.
    Only a run that is moved to other recordings has its robot and its cameras read anew.
    """
    if type(data := config.data) is not type(earlier):
        return config
    data = attrs.evolve(data, delta_from=data.delta_from or earlier.delta_from)
    is_moved = (data.repo_id, data.extra_repo_ids) != (earlier.repo_id, earlier.extra_repo_ids)
    return attrs.evolve(config, data=data if is_moved and config.allow_config_change else data.as_begun(earlier))


def written_out(config: Config, data: Mixture, *, is_new: bool = True) -> Config:
    """The config with what was read from the data filled in, so that a checkpoint stands alone.

    Args:
        is_new: False for a run that has begun, whose deltas stay as they are.
    """
    settings = source_of(config).written_out(config.data, data)
    if is_new and settings.use_delta_joint_actions and settings.delta_from is None:
        settings = attrs.evolve(settings, delta_from=_delta_from(data.robot, seen_robot(settings)))
    if settings.use_delta_joint_actions:
        deltas.stated(seen_robot(settings), settings.delta_from)
    return attrs.evolve(config, data=settings)


def _delta_from(recorded: Robot, seen: Robot) -> tuple[str, ...] | None:
    if new := [joint.name for joint in seen.actions if joint not in recorded.actions]:
        raise DataError(
            f"Your transforms give the new actions {', '.join(new)}, and it is not known what a delta subtracts from "
            f"them. Pass --data.delta-from with one of {', '.join(joint.name for joint in seen.state)} or "
            f"{deltas.ABSOLUTE} for each action, or --data.no-use-delta-joint-actions."
        )
    return deltas.by_meaning(seen)


def data_fingerprint(data: Mixture) -> str:
    """A hash of the episodes, their numbers and their tasks. Pictures are too many to read.

    Checkpoints store it, so the way in which it is computed is part of their format.
    """
    return compute.fingerprint(data, sorted(data.tasks))


def dataset_name(data: EpisodeData) -> str:
    """The dataset's name, which is safe to use in paths: a Hub id as it is, or the last folder of a path."""
    if data.repo_id is None and data.robot:
        return data.robot.name
    repo_id = (data.repo_id or "").removeprefix(BUILTIN)
    return repo_id if looks_like_hub_id(repo_id) else Path(places.located(repo_id)).expanduser().resolve().name


def describe_to_model(config: RobotConfig, data: Mixture, stats: NormStats | None, *, is_sound: bool) -> DataSpec:
    """What the config's model is told about the data. Pictures are read only if the data `is_sound`."""
    known, sizes = config.model.camera_slots, _picture_sizes(config, data) if is_sound else {}
    return DataSpec(
        robot=seen_robot(config.data),
        cameras={slot: sizes.get(slot, (0, 0)) for slot in data.slots if known is None or slot in known},
        prompts=frozenset(model_prompts(config.data, data)),
        draw=functools.partial(_draw, config, data, stats) if stats and is_sound else None,
    )


def _checked(dataset: object, source: DataSource, settings: EpisodeData, search: Search) -> Episodes:
    """Check what a source has returned, and apply the selection of episodes if the source has not done that."""
    if not isinstance(dataset, Episodes):
        raise DataError(f"The source of {settings.type!r} must give robots.datasets.Episodes, not {dataset!r:.100}.")
    if (robot := settings.robot) and (robot.state, robot.actions) != (dataset.robot.state, dataset.robot.actions):
        raise DataError(f"{dataset.root} has other joints than the robot {robot.name}. Correct --data.robot.")
    chosen = dataset if source.chooses_episodes else dataset.choose(settings.episodes, settings.exclude_episodes)
    chosen.check_finite()
    for camera in chosen.cameras.values() if search.needs_pictures else ():
        picture = np.asarray(chosen.picture(camera, 0))
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise DataError(
                f"The pictures of {camera!r} in {dataset.root} must be uint8 [height, width, 3], not {picture.dtype} "
                f"{list(picture.shape)}."
            )
    return chosen


def _with_every_slot(robot: Robot) -> Robot:
    """The first dataset's robot, with optional cameras in its free slots.

    The other datasets are held to its joints, but may have more cameras.
    """
    free = [slot for slot in SLOTS if all(camera.slot != slot for camera in robot.cameras)]
    return attrs.evolve(robot, cameras=(*robot.cameras, *(Camera(slot, slot, required=False) for slot in free)))


def _picture_sizes(config: RobotConfig, data: Mixture) -> dict[str, tuple[int, int]]:
    """The size of the first picture for each slot, after the user's own transforms."""
    pictures = {
        slot: dataset.picture(camera, 0) for dataset in data.datasets[::-1] for slot, camera in dataset.cameras.items()
    }
    sample = {"state": data.datasets[0].state[0], "image": pictures, "image_mask": dict.fromkeys(pictures, True)}
    return {slot: picture.shape[:2] for slot, picture in action_space(config.data).forward(sample)["image"].items()}


def _draw(config: RobotConfig, data: Mixture, stats: NormStats, count: int) -> Drawn:
    steps = transforms.Chain(action_space(config.data), transforms.Normalize(stats, config.model.uses_quantiles))
    prompts, parts, data = list[str](), [], training_part(config, data)
    for dataset, weight in zip(data.datasets, data.weights, strict=True):
        rows = compute.chosen_rows(dataset, weight, count)
        prompts += [training_prompt(config.data, dataset.task(row)) for row in rows]
        chunks = dataset.action_chunks(rows, config.model.action_horizon)
        parts.append(steps.forward({"state": dataset.state[rows], "actions": chunks}))
    return prompts, {key: np.concatenate([part[key] for part in parts]) for key in ("state", "actions")}
