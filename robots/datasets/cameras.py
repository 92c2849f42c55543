"""Matches a recording's cameras to the model's camera slots."""

import logging
import re
from collections.abc import Mapping, Sequence

from robots import meanings
from robots.datasets.metadata import Metadata
from robots.errors import Findings
from robots.spec import SLOTS, Robot, Slot, in_slot_order

log = logging.getLogger(__name__)

_BASE, *_WRISTS = SLOTS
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
    colour = [key for key in recorded if meanings.is_colour(key) and not metadata.features[key].is_depth]
    named = _named_by(robot, recorded, colour)
    matched = _match(colour, named, robot)
    cameras = {slot: key for slot, key in matched.items() if slot not in SLOTS or not given} | dict(given)
    if every and not (given or robot):
        cameras |= {key.removeprefix("observation.images."): key for key in colour if key not in matched.values()}
    for slot, key in list(cameras.items()):
        if robot and all(camera.slot != slot for camera in robot.cameras):
            findings.add(f"The robot {robot.name} has no camera for {slot}. Pass {_FLAGS[slot]} None.")
        elif key not in recorded:
            free = [other for other in colour if other not in cameras.values()]
            short = [other for other in free if other.endswith(f".{key}")]
            suggested = short[0] if short else _match(free, _named_by(robot, free, free), robot).get(slot)
            if slot == _BASE:  # even a scene camera that the robot's own policies ignore is better than none
                suggested = suggested or _match(free, {}, robot).get(slot)
            findings.add(
                f"The dataset has no pictures for the camera {key!r}; it has {', '.join(recorded) or 'no cameras'}. "
                f"Pass {_FLAGS[slot]} {suggested}"
            )
            cameras[slot] = suggested or key

    unused = [key for key in recorded if key not in cameras.values()]
    if fitting := [f"{_FLAGS[slot]} {key}" for slot, key in matched.items() if slot not in cameras and key in unused]:
        log.warning("%s has more cameras than are used. To use them, pass %s", metadata.root, " ".join(fitting))
    elif unused and not given:
        log.info("Not using the camera %s. The --data.cameras flags choose others.", ", ".join(unused))
    for slot in () if given else _WRISTS:
        if slot in cameras and cameras[slot] not in named and not _ON_A_WRIST.search(cameras[slot]):
            log.warning(
                "The name of %s does not say that it is on a wrist. It feeds %s all the same, as that input is free. "
                "The --data.cameras flags choose otherwise.",
                *(cameras[slot], slot),
            )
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


def _named_by(robot: Robot | None, recorded: Sequence[str], colour: Sequence[str]) -> dict[str, Slot | None]:
    """The slot of each recorded camera that the robot knows: by its whole key, or for colour by its last word."""
    named = {}
    for camera in robot.cameras if robot else ():
        name = camera.key.rpartition("/")[2]
        if keys := [name] if name in recorded else [key for key in colour if key.endswith(f".{name}")]:
            named[keys[0]] = camera.slot
    return named


def _match(colour: Sequence[str], named: Mapping[str, Slot | None], robot: Robot | None) -> dict[Slot, str]:
    """Fill the slots: with the `named` cameras, then with wrist cameras by their side, then with the others."""
    slots = [slot for slot in SLOTS if not robot or any(camera.slot == slot for camera in robot.cameras)]
    matched = {slot: key for key, slot in named.items() if slot}

    def place(key: str, choices: Sequence[Slot]) -> None:
        if slot := next((slot for slot in choices if slot in slots and slot not in matched), None):
            matched[slot] = key

    def own_side_first(key: str) -> list[Slot]:
        return sorted(_WRISTS, key=lambda slot: meanings.side(slot) != meanings.side(key))

    others = [key for key in colour if key not in named]
    for key in sorted(filter(_ON_A_WRIST.search, others), key=lambda key: meanings.side(key) or "unknown"):
        own, other = own_side_first(key)
        # The other side is for a robot that has one wrist, or whose own cameras are crossed.
        may_cross = (
            not meanings.side(key) or own not in slots or meanings.side(matched.get(own, "")) == meanings.side(other)
        )
        place(key, (own, other) if may_cross else (own,))
    scenes = [key for key in others if not _ON_A_WRIST.search(key)]
    scenes.sort(key=lambda key: (not _OVERVIEW.search(key), bool(meanings.side(key))))
    if scenes and _BASE in slots and _BASE not in matched:
        matched[_BASE] = scenes.pop(0)
    for key in sorted(scenes, key=lambda key: not meanings.side(key)):
        place(key, own_side_first(key))
    return matched
