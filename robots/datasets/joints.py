"""Matches a recording's values to a robot's joints."""

import logging
import re
from collections.abc import Sequence

import attrs

from robots.datasets.metadata import Metadata
from robots.errors import DataError, did_you_mean
from robots.spec import Joint, Robot

log = logging.getLogger(__name__)

_USUAL_COLUMNS = {"state": ("observation.state", "state"), "action": ("action", "actions")}
_COLUMN_FLAGS = {"state": "--data.state-keys", "action": "--data.action-sequence-keys"}


@attrs.frozen
class Vector:
    """Where the state or the action is recorded. The columns `keys` are joined, and `picks` taken, or all if None."""

    keys: tuple[str, ...]
    picks: tuple[int, ...] | None
    joints: tuple[Joint, ...]


def find_vector(
    metadata: Metadata, what: str, keys: Sequence[str], wanted: Sequence[str], robot: Robot | None, *, by_name: bool
) -> Vector:
    """Find the state or the action in a dataset.

    Where the width fits the robot, go by position as openpi does. Where the recording is wider, go by name.

    Args:
        what: "state" or "action".
        wanted: The recorded values to take, by name or position. It overrides the matching.
        by_name: Go by name also where the width fits.
    """
    usual = _USUAL_COLUMNS[what]
    keys = tuple(keys) or (next((name for name in usual if name in metadata.features), usual[0]),)
    _check_columns(metadata, keys, what)
    names = _recorded_names(metadata, keys)
    picks = tuple(_position(name, names, what) for name in wanted) or None
    if picks and len(set(picks)) < len(picks):
        raise DataError(f"--data.{what}-joints names a value twice: {' '.join(wanted)}.")
    if robot is None:
        return Vector(keys, picks, tuple(_as_joint(names[index]) for index in picks or range(len(names))))

    joints, source = robot.state if what == "state" else robot.actions, " + ".join(keys)
    matches = [_match(joint.name, names) for joint in joints]
    if picks is None and (by_name or len(names) > len(joints)) and None not in matches:
        picks = tuple(index for index in matches if index is not None)
        left_out = ", ".join(name for index, name in enumerate(names) if index not in picks) or "nothing"
        log.info(
            "%s is %d wide. Taking the %d joints of %s by name, and leaving out %s.",
            source,
            len(names),
            len(joints),
            robot.name,
            left_out,
        )
    elif len(picks or names) != len(joints) or (by_name and picks is None):
        unmatched = [joint.name for joint, index in zip(joints, matches, strict=True) if index is None]
        unnamed = f", of which the dataset does not name {', '.join(unmatched)}" if unmatched and not picks else ""
        raise DataError(
            f"{source} is {len(picks or names)} wide, and the robot {robot.name} has {len(joints)} joints "
            f"there{unnamed}. Pass --data.{what}-joints with {len(joints)} of {', '.join(names)}; or "
            f"{_COLUMN_FLAGS[what]} with other columns; or --data.robot None to take the robot as it was recorded."
        )
    elif picks is None and (moved := [place for place, index in enumerate(matches) if index not in (None, place)]):
        log.warning(
            "The names in %s suggest another order: its value %d is %s, where %s has %s. Going by position, as "
            "openpi does. Pass --data.joints-by-name to go by the names.",
            *(source, moved[0], names[moved[0]], robot.name, joints[moved[0]].name),
        )
    return Vector(keys, picks, joints)


def _check_columns(metadata: Metadata, keys: Sequence[str], what: str) -> None:
    numeric = [key for key, feature in metadata.features.items() if feature.is_numeric]
    if missing := [key for key in keys if key not in numeric]:
        choices = [key for key in numeric if key != "timestamp" and not key.endswith("index")]
        likely = [key for key in choices if what in key] or choices
        raise DataError(
            f"The dataset has no column {missing[0]!r}.{did_you_mean(missing[0], likely)} "
            f"Pass {_COLUMN_FLAGS[what]} with one or more of: {', '.join(likely)}."
        )
    if len(set(keys)) < len(keys):
        raise DataError(f"{_COLUMN_FLAGS[what]} names a column twice: {', '.join(keys)}.")


def _recorded_names(metadata: Metadata, keys: Sequence[str]) -> list[str]:
    """A distinct name for each value of the joined columns."""

    def names_in(key: str) -> Sequence[str]:
        feature = metadata.features[key]
        if feature.names:
            return [f"{key}.{name}" for name in feature.names] if len(keys) > 1 else feature.names
        return [f"{key}.{index}" for index in range(feature.width)] if feature.width > 1 else [key]

    return [name for key in keys for name in names_in(key)]


def _position(name: str, names: Sequence[str], what: str) -> int:
    if name in names:
        return names.index(name)
    if name.isdecimal() and int(name) < len(names):
        return int(name)
    raise DataError(
        f"--data.{what}-joints has {name!r}.{did_you_mean(name, names)} The dataset has: {', '.join(names)}."
    )


def _match(joint: str, names: Sequence[str]) -> int | None:
    """The index of the one recorded name that means `joint`, even as `main_elbow`, `Elbow.pos` or `state.elbow`."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", re.sub(r"^main_|\.pos$|_joint$", "", name.lower()))

    for spelling in (plain, lambda name: plain(name.removesuffix(".pos").rpartition(".")[2])):
        if len(found := [index for index, name in enumerate(names) if spelling(name) == plain(joint)]) == 1:
            return found[0]
    return None


def _as_joint(name: str) -> Joint:
    return Joint(name, unit="", kind="gripper" if "gripper" in name.lower() else "position")
