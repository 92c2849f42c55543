"""ALOHA: two six-joint Trossen arms with parallel grippers."""

import attrs

from robots.catalog.parts import MOBILE_BASE
from robots.spec import Camera, Joint, Robot


def _arm(side: str) -> tuple[Joint, ...]:
    return (
        Joint(f"{side}_waist"),
        Joint(f"{side}_shoulder", convention="mirrored"),
        Joint(f"{side}_elbow", convention="mirrored"),
        Joint(f"{side}_forearm_roll"),
        Joint(f"{side}_wrist_angle"),
        Joint(f"{side}_wrist_rotate"),
        Joint(f"{side}_gripper", unit="fraction", kind="gripper", convention="aloha_gripper"),
    )


ALOHA = Robot(
    name="aloha",
    state=_arm("left") + _arm("right"),
    actions=_arm("left") + _arm("right"),
    cameras=(
        Camera("images/cam_high", "base_0_rgb"),
        Camera("images/cam_left_wrist", "left_wrist_0_rgb", required=False),
        Camera("images/cam_right_wrist", "right_wrist_0_rgb", required=False),
        Camera("images/cam_low", None, required=False),
    ),
    control_hz=50.0,
    asset_id="trossen",
)

ALOHA_MOBILE = attrs.evolve(ALOHA, name="aloha_mobile", actions=ALOHA.actions + MOBILE_BASE, asset_id="trossen_mobile")
