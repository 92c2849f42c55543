"""A config's datasets: finding or making them, and checking them."""

import hashlib
import logging
from pathlib import Path

import attrs
from filelock import FileLock

from registry.schema import Cameras, ConfigError, LeRobotData, RobotConfig
from registry.schema.data import BUILTIN, GENERATED
from robots import SLOTS, Camera, Robot, sim
from robots.datasets import Dataset, Layout, Mixture, read_metadata, resolve_layout
from robots.datasets.audit import audit
from robots.datasets.cameras import find_cameras
from robots.datasets.generated import ANY_ARM, generate_dataset
from robots.errors import Findings
from robots.sim.record import record_expert
from trainers.system import assets
from trainers.system.assets import pins
from trainers.system.assets.sources import looks_like_hub_id

log = logging.getLogger(__name__)

_EXPERT_EPISODES = 6000
_TINY_EXPERT_EPISODES = 40


def open_data(config: RobotConfig, findings: Findings, *, fetch: bool, check_videos: bool = True) -> Mixture | None:
    """Open and check the config's datasets. If problems go into `findings`, the result is only good for more checks.

    Returns:
        None if one cannot be opened, or has yet to be downloaded or made and `fetch` is off.
    """
    data = config.data
    if data.repo_id is None:
        raise ConfigError(f"{config.name} needs your recording. Pass --data.repo-id with its folder or its Hub id.")
    repo_ids = (data.repo_id, *data.extra_repo_ids)
    if data.weights and len(data.weights) != len(repo_ids):
        findings.add(
            f"There are {len(repo_ids)} datasets and {len(data.weights)} weights. Pass --data.weights with one each."
        )

    datasets: list[Dataset] = []
    for number, repo_id in enumerate(repo_ids):
        with findings.check():
            own = _settings_for(repo_id, data, is_first=number == 0)
            if datasets and data.robot is None:
                own = attrs.evolve(own, robot=_with_every_slot(datasets[0].layout.robot))
            if repo_id.startswith(BUILTIN):
                root = _builtin_dataset(attrs.evolve(config, data=own), make=fetch)
            else:
                root = assets.resolve_dataset(repo_id, own.revision, fetch=fetch)
                if root:
                    with findings.check():
                        pins.check([root], own.sha256, own.revision, "--data")
            if root and (dataset := _open_dataset(root.absolute(), own, findings, check_videos=check_videos)):
                datasets.append(dataset)
    if len(datasets) < len(repo_ids):
        return None
    return Mixture(datasets, data.weights if len(data.weights) == len(datasets) else ())


def _settings_for(repo_id: str, data: LeRobotData, *, is_first: bool) -> LeRobotData:
    if repo_id == GENERATED:  # it has just the robot's joints, so there are none to pick
        data = attrs.evolve(data, state_joints=(), action_joints=())
    return (
        data
        if is_first
        else attrs.evolve(data, repo_id=repo_id, revision=None, sha256=(), episodes=(), exclude_episodes=())
    )


def _with_every_slot(robot: Robot) -> Robot:
    """The first dataset describes the robot, and the others are held to its joints. They may have more cameras."""
    free = [slot for slot in SLOTS if all(camera.slot != slot for camera in robot.cameras)]
    return attrs.evolve(robot, cameras=(*robot.cameras, *(Camera(slot, slot, required=False) for slot in free)))


def _open_dataset(root: Path, data: LeRobotData, findings: Findings, *, check_videos: bool) -> Dataset | None:
    """Go as far as possible: a wrong camera or a broken file does not hide what is wrong with the rest."""
    metadata, layout = read_metadata(root, findings), None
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
            camera_findings=findings,
        )
    cameras = layout.cameras if layout else find_cameras(metadata, data.cameras.by_slot(), data.robot, Findings())
    shown = list(cameras.values()) if check_videos else []
    broken = audit(metadata, shown, findings)
    if layout is None or len(broken) == len(metadata.episodes):
        return None
    if 0 < len(broken) <= 100:
        left_out = " ".join(map(str, sorted({*broken, *data.exclude_episodes})))
        findings.problems[-1] += f" To train without the broken files, pass --data.exclude-episodes {left_out}"

    robot = layout.robot
    if data.use_delta_joint_actions and any(robot.delta_mask[len(robot.state) :]):
        findings.add(
            f"Delta actions subtract the state, which has {len(robot.state)} values, from actions that have "
            f"{len(robot.actions)}. Pass --data.no-use-delta-joint-actions."
        )
    dataset = Dataset(metadata.choose((), broken), layout)
    for key in shown:
        with findings.check():
            dataset.picture(key, 0)
    return dataset


def with_layout(config: RobotConfig, data: Mixture) -> RobotConfig:
    """The config with what was read from the data written out, so that a checkpoint stands alone."""
    filled, layout = attrs.evolve(config.data, robot=data.robot), data.datasets[0].layout
    if all(dataset.layout == layout for dataset in data.datasets):  # or else each has to be matched again
        cameras = Cameras(**dict(zip(attrs.fields_dict(Cameras), map(layout.cameras.get, SLOTS), strict=True)))
        filled = attrs.evolve(
            filled, cameras=cameras, state_keys=layout.state_keys, action_sequence_keys=layout.action_keys
        )
    return attrs.evolve(config, data=filled)


def dataset_name(data: LeRobotData) -> str:
    """A Hub id as it is, and of a path only the last folder, so that the name is safe to use in other paths."""
    if data.repo_id is None and data.robot:
        return data.robot.name
    repo_id = (data.repo_id or "").removeprefix(BUILTIN)
    return repo_id if looks_like_hub_id(repo_id) else Path(repo_id).expanduser().resolve().name


def _builtin_dataset(config: RobotConfig, *, make: bool) -> Path | None:
    """Made once, beside its statistics, in a folder whose name follows what decides its content."""
    data, name = config.data, dataset_name(config.data)
    episodes = _TINY_EXPERT_EPISODES if config.name.endswith(".tiny") else _EXPERT_EPISODES
    layout, simulator = _generated_layout(data), None if data.repo_id == GENERATED else sim.demonstrator(name)
    recipe = hashlib.sha256(repr(episodes if simulator else layout).encode()).hexdigest()[:8]
    root = Path(config.assets_base_dir).expanduser() / config.name / name / f"dataset-{recipe}"
    if not root.exists():
        if not make:
            return None
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(root.with_suffix(".lock")):
            if simulator and not root.exists():
                log.info("Recording %d episodes of the scripted expert in %s.", episodes, root)
                record_expert(simulator, root, episodes)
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
