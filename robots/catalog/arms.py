"""The robots that need no conversion: the rest of pi0's pre-training robots, and the SO-100 and SO-101."""

import attrs

from robots.catalog.parts import MOBILE_BASE, ONE_WRIST, TWO_WRISTS, arm, two_arms
from robots.spec import Joint, Robot

_FR3 = arm([f"joint_{number}" for number in range(1, 8)])
_UR5E = ("shoulder_pan", "shoulder_lift", "elbow", "wrist_1", "wrist_2", "wrist_3")
_ARX5 = two_arms([f"joint_{number}" for number in range(1, 7)])
_SO100 = (
    *(Joint(name, unit="deg") for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll")),
    Joint("gripper", unit="percent", kind="gripper"),
)

FRANKA = Robot(name="franka", state=_FR3, actions=_FR3, cameras=ONE_WRIST, control_hz=20.0, asset_id="franka")
UR5E = Robot(name="ur5e", state=arm(_UR5E), actions=arm(_UR5E), cameras=ONE_WRIST, control_hz=20.0, asset_id="ur5e")
UR5E_DUAL = attrs.evolve(
    UR5E, name="ur5e_dual", state=two_arms(_UR5E), actions=two_arms(_UR5E), cameras=TWO_WRISTS, asset_id="ur5e_dual"
)
ARX = Robot(name="arx", state=_ARX5, actions=_ARX5, cameras=TWO_WRISTS, control_hz=50.0, asset_id="arx")
ARX_MOBILE = attrs.evolve(ARX, name="arx_mobile", actions=_ARX5 + MOBILE_BASE, asset_id="arx_mobile")
FIBOCOM_MOBILE = attrs.evolve(ARX_MOBILE, name="fibocom_mobile", asset_id="fibocom_mobile")
SO100 = Robot(name="so100", state=_SO100, actions=_SO100, cameras=ONE_WRIST, control_hz=30.0)
SO101 = attrs.evolve(SO100, name="so101")
