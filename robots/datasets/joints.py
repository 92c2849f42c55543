"""Matches a recording's values to a robot's joints."""

import logging
from collections.abc import Sequence
from typing import Literal

import attrs

from robots import meanings
from robots.catalog import ALOHA
from robots.datasets.metadata import Metadata
from robots.errors import DataError, did_you_mean
from robots.spec import Joint, Robot

log = logging.getLogger(__name__)

_USUAL_COLUMNS = {"state": ("observation.state", "state"), "action": ("action", "actions")}
_COLUMN_FLAGS = {"state": "--data.state-keys", "action": "--data.action-sequence-keys"}

# openpi's ALOHA converter writes these names, with the right arm first, over values that have the left arm first.
_ALOHA = tuple(joint.name for joint in ALOHA.state)
_MISLABELLED = _ALOHA[7:] + _ALOHA[:7]

Order = Literal["place", "meaning", "names"]
"""How a recording that is as wide as its robot is read.

"place" takes the values as they lie. "meaning" follows the names where they tell every joint and are not known to be
wrong. "names" follows them in any case.
"""


@attrs.frozen
class Vector:
    """Where the state or the action is recorded. The columns `keys` are joined, and `picks` taken, or all if None."""

    keys: tuple[str, ...]
    picks: tuple[int, ...] | None
    joints: tuple[Joint, ...]
    is_reordered: bool = False


def find_vector(
    metadata: Metadata, what: str, keys: Sequence[str], wanted: Sequence[str], robot: Robot | None, order: Order
) -> Vector:
    """Find the state or the action in a dataset.

    Args:
        what: "state" or "action".
        wanted: The recorded values to take, by name or position. It overrides the matching.
    """
    usual = _USUAL_COLUMNS[what]
    keys = tuple(keys) or (next((name for name in usual if name in metadata.features), usual[0]),)
    _check_columns(metadata, keys, what)
    names, source = _recorded_names(metadata, keys), " + ".join(keys)
    if order == "meaning" and not wanted and _is_mislabelled(metadata, names):
        names = list(_ALOHA)
    picks = tuple(_position(name, names, what) for name in wanted) or None
    if picks and len(set(picks)) < len(picks):
        raise DataError(f"--data.{what}-joints names a value twice: {' '.join(wanted)}.")
    kinds = [meanings.kind_of(f"{source} {name}" if len(keys) == 1 else name) for name in names]
    if robot is None:
        return Vector(keys, picks, tuple(Joint(names[at], "", kinds[at]) for at in picks or range(len(names))))

    joints = robot.state if what == "state" else robot.actions
    matches = meanings.same_joints([joint.name for joint in joints], names)
    found, fits = tuple(index for index in matches if index is not None), len(names) == len(joints)
    if picks is None and None not in matches and not (fits and order == "place"):
        if found == tuple(range(len(names))):
            return Vector(keys, None, joints)
        left_out = ", ".join(name for index, name in enumerate(names) if index not in found)
        why = f"is {len(names)} wide" if left_out else "has its values in another order"
        how = f", and leaving out {left_out}" * bool(left_out)
        log.info("%s %s. Taking the %d joints of %s by name%s.", source, why, len(joints), robot.name, how)
        return Vector(keys, found, joints, is_reordered=fits)
    if len(picks or names) != len(joints):
        unmatched = [joint.name for joint, index in zip(joints, matches, strict=True) if index is None]
        unnamed = f", of which the dataset does not name {', '.join(unmatched)}" if unmatched and not picks else ""
        raise DataError(
            f"{source} is {len(picks or names)} wide, and the robot {robot.name} has {len(joints)} joints "
            f"there{unnamed}. Pass --data.{what}-joints with {len(joints)} of {', '.join(names)}; or "
            f"{_COLUMN_FLAGS[what]} with other columns; or --data.robot None to take the robot as it was recorded."
        )
    doubtful = [
        place
        for place, (index, joint) in enumerate(zip(matches, joints, strict=True))
        if index not in (None, place) or (kinds[place] == "gripper" != joint.kind)
    ]
    if picks is None and None in matches and (doubtful or order == "names"):
        place = (doubtful or [matches.index(None)])[0]
        log.warning(
            "The names in %s do not tell all joints of %s, so its values go by place: value %d, named %s, is taken as "
            "%s. If that is wrong, pass --data.%s-joints with the right order.",
            *(source, robot.name, place, names[place], joints[place].name, what),
        )
    return Vector(keys, picks, joints)


def _is_mislabelled(metadata: Metadata, names: Sequence[str]) -> bool:
    """Whether openpi's converter wrote these names. It gives the same to every column."""
    columns = (key for usual in _USUAL_COLUMNS.values() for key in usual if key in metadata.features)
    return tuple(names) == _MISLABELLED and all(metadata.features[key].names == _MISLABELLED for key in columns)


def warn_if_mislabelled(metadata: Metadata, state: Vector) -> None:
    """Say that a dataset's names were not followed, as they are those of openpi's ALOHA converter."""
    if state.picks is None and _is_mislabelled(metadata, _recorded_names(metadata, state.keys)):
        log.warning(
            "%s has the joint names of openpi's ALOHA converter, which mislabels the arms, so the left arm is taken to "
            "come first. Only if the right arm really does, pass --data.joints-by-name, which swaps them.",
            metadata.root,
        )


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
    for key in keys:
        if (feature := metadata.features[key]).declared_width not in (None, feature.width):
            log.warning(
                "%s has %d values a row in %r, and its meta/info.json says %d. Going by the rows.",
                *(metadata.root, feature.width, key, feature.declared_width),
            )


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
