"""The joints and cameras that the catalog's robots are put together from."""

from collections.abc import Sequence

from robots.spec import Camera, Joint

SCENE = Camera("images/base", "base_0_rgb")
ONE_WRIST = (SCENE, Camera("images/wrist", "left_wrist_0_rgb", required=False))
TWO_WRISTS = (
    SCENE,
    Camera("images/left_wrist", "left_wrist_0_rgb", required=False),
    Camera("images/right_wrist", "right_wrist_0_rgb", required=False),
)
MOBILE_BASE = (Joint("base_x", unit="m/s", kind="velocity"), Joint("base_y", unit="m/s", kind="velocity"))


def arm(names: Sequence[str], prefix: str = "", unit: str = "rad") -> tuple[Joint, ...]:
    """An arm's joints: the named ones, and then a gripper."""
    return (*(Joint(prefix + name, unit) for name in names), Joint(f"{prefix}gripper", unit="fraction", kind="gripper"))


def two_arms(names: Sequence[str]) -> tuple[Joint, ...]:
    """The joints of two arms: left, then right, as seen from behind the robot."""
    return arm(names, "left_") + arm(names, "right_")
