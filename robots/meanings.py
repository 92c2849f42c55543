"""Reads what the name of a joint or a camera means, however a recorder has spelled it."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from robots.spec import JointKind

Side = Literal["left", "right"]

_SPELLED_OUT = {"l": "left", "r": "right", "j": "joint", "joints": "joint"}
_POSITION = {"pos", "position", "positions", "qpos"}
_DECORATION = _POSITION | {"action", "actions", "cmd", "command", "goal", "main", "observation", "state", "target"}
_GENERIC = {"arm", "follower", "joint", "leader", "motor"}
_GRIPPER = {"claw", "finger", "fingers", "grip", "jaw"}
_EFFORT = {"eff", "effort", "force", "tau", "torque"}
_RATE = {"delta", "qvel", "speed", "vel", "velocities", "velocity", "vx", "vy", "vz", "wheel", "wheels", "wz"}
_NOT_COLOUR = {"disparity", "flow", "infrared", "ir", "mask", "normal", "normals", "seg", "segmentation", "thermal"}


def words(name: str) -> list[str]:
    """The words and numbers of a name in lower case: `kLeftElbow_2.pos` has k, left, elbow, 2 and pos."""
    found = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [_SPELLED_OUT.get(word, word) for word in found]


def side(name: str) -> Side | None:
    """The side that a name mentions first."""
    found = re.search(r"left|(?<!b)(?<!up)right", " ".join(words(name)))
    return found and ("left" if found[0] == "left" else "right")


def is_colour(camera: str) -> bool:
    """Whether a camera's name allows ordinary pictures, as opposed to depth, segmentation and the like."""
    return "depth" not in camera.lower() and _NOT_COLOUR.isdisjoint(words(camera))


def kind_of(joint: str) -> JointKind:
    """The kind of a recorded value. One whose name says nothing else is a position."""
    own = set(words(joint))
    if own & _EFFORT:
        return "effort"
    if own & _RATE or (own & {"angular", "linear"} and not own & _POSITION):
        return "velocity"
    return "gripper" if "gripper" in joint.lower() or own & _GRIPPER else "position"


def same_joints(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """For each wanted joint, the index of the one name that means it, or None. No index is given twice.

    Case, separators, the order of words and decorations such as `main_`, `.pos` and `action.` do not matter.
    """
    found: list[int | None] = [None] * len(wanted)
    for spelling in _SPELLINGS:
        asked = [spelling(name) if index is None else None for name, index in zip(wanted, found, strict=True)]
        offered = [None if index in found else spelling(name) for index, name in enumerate(names)]
        for place, meaning in enumerate(asked):
            if meaning and asked.count(meaning) == offered.count(meaning) == 1:
                found[place] = offered.index(meaning)
    return found


def _plain(name: str) -> list[str]:
    return [word for word in words(name) if word not in _DECORATION]


def _in_any_order(name: str, without: frozenset[str] | set[str] = frozenset()) -> str:
    """The sorted words, and then the numbers in their order. Numbers alone say nothing of a joint."""
    own = [word for word in _plain(name) if word not in without]
    letters = sorted(word for word in own if not word.isdecimal())
    return " ".join([*letters, *filter(str.isdecimal, own)]) if letters else ""


# From the strictest to the loosest.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    _in_any_order,
    lambda name: _in_any_order(name) and "".join(_plain(name)),
    lambda name: _in_any_order(name, _GENERIC),
    lambda name: _in_any_order(name.removesuffix(".pos").rpartition(".")[2]),
)
