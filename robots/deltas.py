"""Pairs each of a robot's actions with the state joint that a delta action subtracts from it."""

import logging
from collections.abc import Sequence

from robots import meanings
from robots.errors import DataError, did_you_mean
from robots.spec import RELATIVE_KINDS, Robot

log = logging.getLogger(__name__)

ABSOLUTE = "none"
"""Stands in a list of state joints for an action from which nothing is subtracted."""

Sources = tuple[int | None, ...]
"""For each action, the index of the state joint that is subtracted from it. None leaves the action absolute."""


def by_place(robot: Robot) -> Sources:
    """The pairs of openpi, which subtracts from each action the state's value at the same index."""
    return tuple(index if relative else None for index, relative in enumerate(robot.delta_mask))


def stated(robot: Robot, given: Sequence[str] | None) -> Sources:
    """The pairs that `--data.delta-from` gives by name or position. Without it, they go by place."""
    names = [joint.name for joint in robot.state]
    if given is None:
        if any(robot.delta_mask[len(names) :]):
            raise DataError(
                f"Delta actions subtract the state, which has {len(names)} values, from actions that have "
                f"{len(robot.actions)}. Pass --data.no-use-delta-joint-actions, or --data.delta-from to pair them."
            )
        return by_place(robot)
    if len(given) != len(robot.actions):
        raise DataError(
            f"--data.delta-from has {len(given)} words, and {robot.name} has {len(robot.actions)} actions. Give each "
            f"action one of the state's joints, or {ABSOLUTE}."
        )
    known = {ABSOLUTE: None} | {word: index for index, name in enumerate(names) for word in (str(index), name)}
    if unknown := [word for word in given if word not in known]:
        raise DataError(
            f"--data.delta-from has {unknown[0]!r}.{did_you_mean(unknown[0], names)} The state has: {', '.join(names)}."
        )
    return tuple(known[word] for word in given)


def by_meaning(robot: Robot) -> tuple[str, ...] | None:
    """The value of `--data.delta-from` that pairs the joints by their names. None if that is also by place.

    It warns of each assumption that it has to make where the names cannot tell.
    """
    relative = [index for index, is_relative in enumerate(robot.delta_mask) if is_relative]
    positions = [index for index, joint in enumerate(robot.state) if joint.kind in RELATIVE_KINDS]
    matches = meanings.same_joints(
        [robot.actions[index].name for index in relative], [robot.state[index].name for index in positions]
    )
    pairs = {action: positions[match] for action, match in zip(relative, matches, strict=True) if match is not None}
    unpaired = [robot.actions[index].name for index in relative if index not in pairs]
    assumption = f"The state has no position for the actions {', '.join(unpaired)}, so they stay absolute."
    if unpaired and not pairs:
        stated(robot, None)
        pairs = {index: index for index in relative if index in positions}
        assumption = "The names do not tell which joints of the state and the actions go together, so they go by place."
    words = tuple(robot.state[pairs[index]].name if index in pairs else ABSOLUTE for index in range(len(robot.actions)))
    flag = f"--data.delta-from {' '.join(words)}"

    # One side may count its joints from 0, and the other from 1.
    is_numbered = any(word.isdecimal() for name in unpaired for word in meanings.words(name))
    if is_numbered and any(action != state for action, state in pairs.items()):
        raise DataError(
            f"The joints of the state and the actions are numbered differently, so delta actions cannot pair "
            f"{', '.join(unpaired)}. Correct this guess, which names a state joint for each action, and pass it: {flag}"
        )
    if unpaired:
        log.warning("%s If that is wrong, correct and pass %s", assumption, flag)
    is_recorded = not any(joint.unit for joint in robot.actions)
    if is_recorded and all(joint.kind != "gripper" for joint in robot.actions) and len(pairs) == len(robot.actions):
        log.warning(
            "No action is named as a gripper or a velocity, so all %d are made relative. To keep one absolute, put "
            "%s in its place in %s",
            *(len(pairs), ABSOLUTE, flag),
        )
    return None if tuple(map(pairs.get, range(len(robot.actions)))) == by_place(robot) else words
