"""LeRobot datasets: finding or making one, and checking it."""

import hashlib
import logging
from pathlib import Path
from typing import Any, cast

import attrs
from filelock import FileLock

from registry import places
from registry.schema import Cameras, ConfigError, LeRobotData, RobotConfig
from registry.schema.data.interface import BUILTIN
from registry.schema.data.lerobot import GENERATED
from robots import SLOTS
from robots.datasets import Dataset, Layout, Mixture, read_metadata, resolve_layout
from robots.datasets.audit import audit
from robots.datasets.cameras import find_cameras
from robots.datasets.generated import ANY_ARM, generate_dataset
from robots.errors import Findings
from robots.suites import suite
from trainers.core.search import Search
from trainers.data.demonstrations import expert_of, record
from trainers.data.interface import DataSource
from trainers.data.recordings import dataset_name
from trainers.system import assets, host
from trainers.system.assets import pins

log = logging.getLogger(__name__)

_EXPERT_EPISODES = 6000


class LeRobotSource(DataSource):
    """Finds, downloads or generates a LeRobot dataset, and checks it against the config."""

    chooses_episodes = True

    def open(self, search: Search, config: Any) -> Dataset | None:
        data: LeRobotData = config.data
        if data.repo_id is None:
            raise ConfigError(f"{config.name} needs your recording. Pass --data.repo-id with its folder or its Hub id.")
        if data.repo_id == GENERATED:
            data = attrs.evolve(data, state_joints=(), action_joints=())  # it has just the robot's joints
            if not search.fetch:  # the first pass
                log.info("Using a small generated dataset. Pass --data.repo-id to train on a real one.")
        if str(data.repo_id).startswith(BUILTIN):
            root = _builtin_dataset(config, data, make=search.fetch)
        elif root := assets.resolve_dataset(str(data.repo_id), data.revision, fetch=search.fetch):
            with search.findings.check():
                pins.check([root], data.sha256, data.revision, "--data")
        return _open_dataset(root.absolute(), data, search, config.model.camera_slots is None) if root else None

    def written_out(self, settings: LeRobotData, data: Mixture) -> LeRobotData:
        layout, *others = layouts = [cast(Dataset, dataset).layout for dataset in data.datasets]
        by_name = settings.joints_by_name or any(own.is_reordered for own in layouts)
        filled = attrs.evolve(settings, robot=data.robot, joints_by_name=by_name)
        if any(other != layout for other in others):  # each has to be matched again
            return filled
        cameras = Cameras(**dict(zip(attrs.fields_dict(Cameras), map(layout.cameras.get, SLOTS), strict=True)))
        return attrs.evolve(
            filled, cameras=cameras, state_keys=layout.state_keys, action_sequence_keys=layout.action_keys
        )

    def fetch(self, config: Any, findings: Findings) -> None:
        if config.data.repo_id is None and "imitate" in config.algorithm.needs:
            log.info("Dataset: none is named. Pass --data.repo-id to fetch one too.")
        for own in config.data.recordings:
            if own.repo_id and not own.repo_id.startswith(BUILTIN):
                with findings.check():
                    log.info("Dataset: %s", assets.resolve_dataset(own.repo_id, own.revision, fetch=True))


def _open_dataset(root: Path, data: LeRobotData, search: Search, every_camera: bool) -> Dataset | None:
    """Open and check a dataset as far as possible, so that a wrong camera or a broken file hides no other problem."""
    findings = search.findings
    metadata, layout = read_metadata(root, findings), None
    for problem in metadata.contradictions:
        search.object_to(problem)
    if metadata.episodes:
        metadata = metadata.choose(data.episodes, data.exclude_episodes)
    with findings.check():
        layout = resolve_layout(
            metadata,
            data.robot,
            data.cameras.by_slot(),
            data.state_keys,
            data.action_sequence_keys,
            state_joints=data.state_joints,
            action_joints=data.action_joints,
            joints_by_name=data.joints_by_name,
            infers_order=not search.follows_run,
            every_camera=every_camera,
            camera_findings=findings,
        )
    cameras = layout.cameras if layout else find_cameras(metadata, data.cameras.by_slot(), data.robot, Findings())
    shown = list(cameras.values()) if search.needs_pictures else []
    broken = audit(metadata, shown, findings)
    if layout is None or len(broken) == len(metadata.episodes):
        return None
    if 0 < len(broken) <= 100:
        left_out = " ".join(map(str, sorted({*broken, *data.exclude_episodes})))
        findings.problems[-1] += f" To train without the broken files, pass --data.exclude-episodes {left_out}"

    dataset = Dataset(metadata.choose((), broken), layout)
    for key in shown:
        with findings.check():
            dataset.picture(key, 0)
            if dataset.is_deep(key):
                search.object_to(
                    f"{key} in {root} is a depth map of more than 8 bits, whose range a colour picture would lose. "
                    "Choose other cameras with the --data.cameras flags, or store it scaled to 8 bits."
                )
    return dataset


def _builtin_dataset(config: RobotConfig, data: LeRobotData, *, make: bool) -> Path | None:
    """The folder of a built-in dataset, beside its statistics.

    It is made once, and is named after what decides its content.
    """
    name = dataset_name(data)
    episodes = data.expert_episodes or _EXPERT_EPISODES
    layout, simulator = _generated_layout(data), None if data.repo_id == GENERATED else suite(name)
    recipe = hashlib.sha256(repr(episodes if simulator else layout).encode()).hexdigest()[:8]
    root = places.output(config.assets_base_dir, config.name, name, f"dataset-{recipe}")
    if not root.exists():
        is_flawed = bool(simulator and expert_of(simulator).expert_is_flawed)
        if not make:
            return None
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root.with_suffix(".lock")):
            if simulator and not root.exists():
                log.info("Recording %d episodes of the scripted expert in %s.", episodes, root)
                processes = min(episodes, host.room_for_processes(simulator.memory_bytes)) * simulator.heavy
                record(simulator, root, episodes, processes=processes, failures=is_flawed)
            elif not root.exists():
                generate_dataset(root, layout)
    return root


def _generated_layout(data: LeRobotData) -> Layout:
    robot = data.robot or ANY_ARM
    own = {
        camera.slot: f"observation.images.{camera.key.rpartition('/')[2]}" for camera in robot.cameras if camera.slot
    }
    state_keys, action_keys = data.state_keys or ("observation.state",), data.action_sequence_keys or ("action",)
    return Layout(robot, data.cameras.by_slot() or own, state_keys, action_keys)
