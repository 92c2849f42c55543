"""LIBERO: a simulated Franka arm commanded by end-effector displacements."""

from robots.spec import Camera, Joint, Robot

_POSITION = ("x", "y", "z")
_AXIS_ANGLE = ("rx", "ry", "rz")

LIBERO = Robot(
    name="libero",
    state=(
        *(Joint(name, unit="m") for name in _POSITION),
        *(Joint(name) for name in _AXIS_ANGLE),
        Joint("left_finger", unit="m", kind="gripper"),
        Joint("right_finger", unit="m", kind="gripper"),
    ),
    actions=(
        *(Joint(name, unit="command", kind="displacement") for name in _POSITION + _AXIS_ANGLE),
        Joint("gripper", unit="command", kind="gripper"),
    ),
    cameras=(Camera("observation/image", "base_0_rgb"), Camera("observation/wrist_image", "left_wrist_0_rgb")),
    control_hz=10.0,
    state_keys=("observation/state",),
)
