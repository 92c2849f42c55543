"""How a dataset's columns and cameras make up a robot."""

import logging
import math
from collections.abc import Mapping, Sequence

import attrs

from robots.datasets.cameras import find_cameras
from robots.datasets.joints import Order, find_vector, warn_if_mislabelled
from robots.datasets.metadata import Metadata
from robots.errors import DataError, Findings
from robots.spec import Camera, Robot, Slot

log = logging.getLogger(__name__)


@attrs.frozen
class Layout:
    """Which columns and cameras of a dataset make up a robot.

    Picks are positions in the joined columns; None is all.

    Attributes:
        is_reordered: Whether names have changed the order of columns that are as wide as the robot.
    """

    robot: Robot
    cameras: Mapping[Slot, str]
    state_keys: tuple[str, ...]
    action_keys: tuple[str, ...]
    state_picks: tuple[int, ...] | None = None
    action_picks: tuple[int, ...] | None = None
    is_reordered: bool = attrs.field(default=False, repr=False)  # a generated dataset is named after the `repr`


def resolve_layout(
    metadata: Metadata,
    robot: Robot | None = None,
    cameras: Mapping[Slot, str] | None = None,
    state_keys: Sequence[str] = (),
    action_keys: Sequence[str] = (),
    *,
    state_joints: Sequence[str] = (),
    action_joints: Sequence[str] = (),
    joints_by_name: bool = False,
    infers_order: bool = True,
    every_camera: bool = False,
    camera_findings: Findings | None = None,
) -> Layout:
    """The dataset's layout: what is given is checked, and the rest is worked out.

    Without a robot, the recorded one is described.

    Args:
        infers_order: Whether names may reorder columns that are as wide as the robot, without `joints_by_name`.
        every_camera: Whether the model takes more cameras than the usual three.
        camera_findings: Takes the problems with cameras, so that they do not keep the numbers from being checked.
    """
    findings = Findings(DataError)
    order: Order = "names" if joints_by_name else "meaning" if infers_order else "place"
    with findings.check():
        state = find_vector(metadata, "state", state_keys, state_joints, robot, order)
    with findings.check():
        action = find_vector(metadata, "action", action_keys, action_joints, robot, order)
    found = find_cameras(metadata, cameras or {}, robot, camera_findings or findings, every=every_camera)
    findings.raise_if_any()

    if order == "meaning":
        warn_if_mislabelled(metadata, state)
    if robot and not math.isclose(metadata.fps, robot.control_hz, rel_tol=0.05):
        log.warning(
            "%s was recorded at %g Hz, and %s is controlled at %g Hz. Play the policy's actions at %g Hz, or resample.",
            *(metadata.root, metadata.fps, robot.name, robot.control_hz, metadata.fps),
        )
    robot = robot or Robot(
        name=str(metadata.robot_type or "recorded"),
        state=state.joints,
        actions=action.joints,
        cameras=tuple(Camera(key, slot) for slot, key in found.items()),
        control_hz=metadata.fps,
        state_keys=state.keys if state.picks is None else ("state",),
    )
    is_reordered = state.is_reordered or action.is_reordered
    return Layout(robot, found, state.keys, action.keys, state.picks, action.picks, is_reordered)
