"""The two simulated tasks of the ALOHA paper: where their objects start, how they are scored, and their scripts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

STEPS = 400
LEFT, RIGHT = "vx300s_left/10_left_gripper_finger", "vx300s_right/10_right_gripper_finger"

Touches = Callable[[str, str], bool]
"""Whether two geoms touch. A name stands for all that begin with it."""

_LEVEL = np.array([1.0, 0, 0, 0])
_WRISTS = (-0.31718881, 0.5, 0.29525084), (0.31718881, 0.49999888, 0.29525084)
_CLOSED, _OPEN = 0, 1


class Waypoint(NamedTuple):
    """Where a wrist is at one step, with its quaternion and the command for its gripper."""

    step: int
    position: np.ndarray
    rotation: np.ndarray
    gripper: float


Script = tuple[Sequence[Waypoint], Sequence[Waypoint]]
"""The waypoints of the left arm, and of the right."""


class Task(NamedTuple):
    """One task.

    Attributes:
        scene: Its name in gym-aloha's files.
        x_ranges: For each object, the range in which it starts.
        stage: How many of the paper's three stages the present contacts show. The third is success.
        script: The expert's waypoints, for the objects' positions.
    """

    scene: str
    instruction: str
    x_ranges: Sequence[tuple[float, float]]
    stage: Callable[[Touches], int]
    script: Callable[..., Script]

    def positions(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([(rng.uniform(*x), rng.uniform(0.4, 0.6), 0.05) for x in self.x_ranges])

    def commands(self, positions: np.ndarray) -> np.ndarray:
        """The script as [steps, arms, position and quaternion and gripper], linear between its waypoints."""
        arms = []
        for wrist, waypoints in zip(_WRISTS, self.script(*positions), strict=True):
            path = [Waypoint(0, np.array(wrist), _LEVEL, _CLOSED), *waypoints]
            steps, values = [point.step for point in path], np.array([np.hstack(point[1:]) for point in path])
            arms.append(np.column_stack([np.interp(np.arange(STEPS), steps, column) for column in values.T]))
        return np.stack(arms, axis=1)


def _turned(axis: str, degrees: float) -> np.ndarray:
    half = np.radians(degrees) / 2
    return np.array([np.cos(half), *(np.sin(half) * (own == axis) for own in "xyz")])


def _transfer_stage(touches: Touches) -> int:
    is_lifted = not touches("red_box", "table")
    return 3 if is_lifted and touches("red_box", LEFT) else touches("red_box", RIGHT) * (1 + is_lifted)


def _transfer_script(cube: np.ndarray) -> Script:
    middle, down, sideways = np.array([0, 0.5, 0.25]), _turned("y", -60), _turned("x", 90)
    left = [
        Waypoint(100, np.add(middle, (-0.1, 0, -0.02)), sideways, _OPEN),
        Waypoint(260, np.add(middle, (0.02, 0, -0.02)), sideways, _OPEN),
        Waypoint(310, np.add(middle, (0.02, 0, -0.02)), sideways, _CLOSED),
        Waypoint(360, np.add(middle, (-0.1, 0, -0.02)), _LEVEL, _CLOSED),
    ]
    right = [
        Waypoint(90, np.add(cube, (0, 0, 0.08)), down, _OPEN),
        Waypoint(130, np.add(cube, (0, 0, -0.015)), down, _OPEN),
        Waypoint(170, np.add(cube, (0, 0, -0.015)), down, _CLOSED),
        Waypoint(200, np.add(middle, (0.05, 0, 0)), down, _CLOSED),
        Waypoint(220, middle, down, _CLOSED),
        Waypoint(310, middle, down, _OPEN),
        Waypoint(360, np.add(middle, (0.1, 0, 0)), down, _OPEN),
    ]
    return left, right


def _insertion_stage(touches: Touches) -> int:
    if touches("red_peg", "pin"):
        return 3
    if touches("red_peg", "table") or touches("socket", "table"):
        return 0
    return 2 if touches("red_peg", "socket") else int(touches("red_peg", RIGHT) and touches("socket", LEFT))


def _insertion_script(peg: np.ndarray, socket: np.ndarray) -> Script:
    def arm(held: np.ndarray, side: int, height: float) -> list[Waypoint]:
        down = _turned("y", -60 * side)
        return [
            Waypoint(120, np.add(held, (0, 0, 0.08)), down, _OPEN),
            Waypoint(170, np.add(held, (0, 0, -0.03)), down, _OPEN),
            Waypoint(220, np.add(held, (0, 0, -0.03)), down, _CLOSED),
            Waypoint(285, np.array([0.1 * side, 0.5, height]), down, _CLOSED),
            Waypoint(340, np.array([0.05 * side, 0.5, height]), down, _CLOSED),
        ]

    return arm(socket, -1, 0.15), arm(peg, 1, 0.15715)


TRANSFER_CUBE = Task("transfer_cube", "Transfer cube", [(0.0, 0.2)], _transfer_stage, _transfer_script)
INSERTION = Task("insertion", "Insert the peg", [(0.1, 0.2), (-0.2, -0.1)], _insertion_stage, _insertion_script)
