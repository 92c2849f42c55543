"""Which of a dataset's columns and cameras are which part of a robot."""

import logging
import re
from collections.abc import Mapping, Sequence

import attrs

from robots.datasets.metadata import Metadata
from robots.errors import DataError, Findings, did_you_mean
from robots.spec import SLOTS, Camera, Joint, Robot, Slot

log = logging.getLogger(__name__)

_CAMERA_FLAGS = dict(
    zip(SLOTS, (f"--data.cameras.{name}" for name in ("base", "left-wrist", "right-wrist")), strict=True)
)
_ON_A_WRIST = re.compile("wrist|hand|gripper", re.IGNORECASE)
_OVERVIEW = re.compile("high|top|front|head|base|main", re.IGNORECASE)


@attrs.frozen
class Layout:
    robot: Robot
    cameras: Mapping[Slot, str]
    state_keys: tuple[str, ...]
    action_keys: tuple[str, ...]


def resolve_layout(
    metadata: Metadata,
    robot: Robot | None = None,
    cameras: Mapping[Slot, str] | None = None,
    state_keys: Sequence[str] = (),
    action_keys: Sequence[str] = (),
) -> Layout:
    """Check what is given against the dataset, and work out what is not. Without a robot, describe the recorded one."""
    findings = Findings(DataError)
    state_keys = tuple(state_keys) or _usual(metadata, "observation.state", "state")
    action_keys = tuple(action_keys) or _usual(metadata, "action", "actions")
    with findings.check():
        _check_columns(metadata, state_keys, "--data.state-keys", robot, robot.state if robot else ())
    with findings.check():
        _check_columns(metadata, action_keys, "--data.action-sequence-keys", robot, robot.actions if robot else ())

    recorded = _recorded_cameras(metadata)
    cameras = dict(cameras or _match_cameras(recorded, robot))
    for slot, key in cameras.items():
        if key not in recorded:
            findings.add(
                f"The dataset has no pictures for the camera {key!r}.{did_you_mean(key, recorded)} Pass "
                f"{_CAMERA_FLAGS[slot]} with None or one of: {', '.join(recorded) or '(it has no cameras)'}."
            )
        elif robot and all(camera.slot != slot for camera in robot.cameras):
            findings.add(f"The robot {robot.name} has no camera for {slot}. Pass {_CAMERA_FLAGS[slot]} None.")
    findings.raise_if_any()

    robot = robot or Robot(
        name=metadata.robot_type or "recorded",
        state=_joints(metadata, state_keys),
        actions=_joints(metadata, action_keys),
        cameras=tuple(Camera(key, slot) for slot, key in cameras.items()),
        control_hz=metadata.fps,
        state_keys=state_keys,
    )
    return Layout(robot, {slot: cameras[slot] for slot in SLOTS if slot in cameras}, state_keys, action_keys)


def _usual(metadata: Metadata, *names: str) -> tuple[str, ...]:
    return (next((name for name in names if name in metadata.features), names[0]),)


def _check_columns(
    metadata: Metadata, keys: Sequence[str], flag: str, robot: Robot | None, joints: Sequence[Joint]
) -> None:
    numeric = {key: feature.width for key, feature in metadata.features.items() if feature.is_numeric}
    if missing := [key for key in keys if key not in numeric]:
        choices = [key for key in numeric if key != "timestamp" and not key.endswith("index")]
        raise DataError(
            f"The dataset has no column {missing[0]!r}.{did_you_mean(missing[0], choices)} "
            f"Pass {flag} with one or more of: {', '.join(choices)}."
        )
    if len(set(keys)) < len(keys):
        raise DataError(f"{flag} names a column twice: {', '.join(keys)}.")
    if robot and (width := sum(numeric[key] for key in keys)) != len(joints):
        raise DataError(
            f"{' + '.join(keys)} is {width} wide, and the robot {robot.name} has {len(joints)} joints there. "
            f"Pass {flag} with the right columns, or --data.robot None to take the robot as it was recorded."
        )


def _recorded_cameras(metadata: Metadata) -> list[str]:
    """Some datasets declare a camera that has no files."""
    return [
        key
        for key, feature in metadata.features.items()
        if feature.dtype == "image"
        or any(
            key in episode.clips and (metadata.root / episode.clips[key].file).exists() for episode in metadata.episodes
        )
    ]


def _match_cameras(recorded: Sequence[str], robot: Robot | None) -> dict[Slot, str]:
    """By the robot's own camera names where the dataset uses them, and otherwise by what the names suggest."""
    own = {camera.key.rpartition("/")[2]: camera.slot for camera in robot.cameras} if robot else {}
    slots = [slot for slot in SLOTS if not robot or slot in own.values()]
    named = {key: own[name] for key in recorded for name in (key, key.rpartition(".")[2]) if name in own}
    matched = {slot: key for key, slot in named.items() if slot}

    others = [key for key in recorded if key not in named and "depth" not in key.lower()]
    wrists = sorted(filter(_ON_A_WRIST.search, others), key=lambda key: "right" in key.lower())
    scenes = sorted((key for key in others if key not in wrists), key=lambda key: not _OVERVIEW.search(key))
    for keys, candidates in ((wrists, SLOTS[1:]), (scenes, SLOTS)):
        matched |= zip((slot for slot in candidates if slot in slots and slot not in matched), keys, strict=False)
    if unused := [key for key in recorded if key not in matched.values()]:
        log.info("Not using the camera %s. The --data.cameras flags choose others.", ", ".join(unused))
    return matched


def _joints(metadata: Metadata, keys: Sequence[str]) -> tuple[Joint, ...]:
    def names_in(key: str) -> Sequence[str]:
        feature = metadata.features[key]
        if feature.names:
            return [f"{key}.{name}" for name in feature.names] if len(keys) > 1 else feature.names
        return [f"{key}.{index}" for index in range(feature.width)]

    return tuple(
        Joint(name, unit="", kind="gripper" if "gripper" in name.lower() else "position")
        for key in keys
        for name in names_in(key)
    )
