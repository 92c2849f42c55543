"""Matches a recording's cameras to the model's camera slots."""

import logging
import re
from collections.abc import Mapping, Sequence

from robots.datasets.metadata import Metadata
from robots.errors import Findings
from robots.spec import SLOTS, Robot, Slot, in_slot_order

log = logging.getLogger(__name__)

_FLAGS = dict(zip(SLOTS, (f"--data.cameras.{name}" for name in ("base", "left-wrist", "right-wrist")), strict=True))
_ON_A_WRIST = re.compile("wrist|hand|gripper", re.IGNORECASE)
_OVERVIEW = re.compile("high|top|front|head|base|main", re.IGNORECASE)


def find_cameras(
    metadata: Metadata, given: Mapping[Slot, str], robot: Robot | None, findings: Findings, *, every: bool = False
) -> dict[Slot, str]:
    """The recording's camera for each slot: the given ones after a check, or else matched by name.

    A camera that is not there goes into `findings`, and the one that we suggest takes its place, so that its files
    are checked in the same run.

    Args:
        every: Where nothing is given, cameras beyond the usual three get slots of their own names.
    """
    recorded = _recorded_cameras(metadata)
    matched = _match_cameras(recorded, robot)
    cameras = {slot: key for slot, key in matched.items() if slot not in SLOTS or not given} | dict(given)
    if every and not (given or robot):
        others = [key for key in recorded if key not in matched.values() and "depth" not in key.lower()]
        cameras |= {key.removeprefix("observation.images."): key for key in others}
    for slot, key in list(cameras.items()):
        if robot and all(camera.slot != slot for camera in robot.cameras):
            findings.add(f"The robot {robot.name} has no camera for {slot}. Pass {_FLAGS[slot]} None.")
        elif key not in recorded:
            free = [other for other in recorded if other not in cameras.values()]
            short = [other for other in free if other.endswith(f".{key}")]
            suggested = (
                short[0] if short else _match_cameras(free, robot).get(slot) or _match_cameras(free, None).get(slot)
            )
            findings.add(
                f"The dataset has no pictures for the camera {key!r}; it has {', '.join(recorded) or 'no cameras'}. "
                f"Pass {_FLAGS[slot]} {suggested}"
            )
            cameras[slot] = suggested or key
    if not given and (unused := [key for key in recorded if key not in cameras.values()]):
        log.info("Not using the camera %s. The --data.cameras flags choose others.", ", ".join(unused))
    return {slot: cameras[slot] for slot in in_slot_order(cameras) if cameras[slot] in recorded}


def _recorded_cameras(metadata: Metadata) -> list[str]:
    """The cameras that have files, as some datasets declare more.

    If none has any, all count, to be reported as missing.
    """
    declared = [key for key, feature in metadata.features.items() if feature.is_camera]

    def has_files(key: str) -> bool:
        clips = (episode.clips[key] for episode in metadata.episodes if key in episode.clips)
        return metadata.features[key].dtype == "image" or any((metadata.root / clip.file).exists() for clip in clips)

    return list(filter(has_files, declared)) or declared


def _match_cameras(recorded: Sequence[str], robot: Robot | None) -> dict[Slot, str]:
    """Match cameras to slots, by the robot's own camera names if the dataset uses them, or else by likely names."""
    own = {camera.key.rpartition("/")[2]: camera.slot for camera in robot.cameras} if robot else {}
    slots = [slot for slot in SLOTS if not robot or slot in own.values()]
    named = {key: own[name] for key in recorded for name in (key, key.rpartition(".")[2]) if name in own}
    matched = {slot: key for key, slot in named.items() if slot}

    others = [key for key in recorded if key not in named and "depth" not in key.lower()]
    wrists = sorted(filter(_ON_A_WRIST.search, others), key=lambda key: "right" in key.lower())
    scenes = sorted((key for key in others if key not in wrists), key=lambda key: not _OVERVIEW.search(key))
    for keys, candidates in ((wrists, SLOTS[1:]), (scenes, SLOTS)):
        matched |= zip((slot for slot in candidates if slot in slots and slot not in matched), keys, strict=False)
    return matched
