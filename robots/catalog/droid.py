"""DROID: a Franka arm commanded by joint velocities."""

from robots.spec import Camera, Joint, Robot

_GRIPPER = Joint("gripper", unit="fraction", kind="gripper")

DROID = Robot(
    name="droid",
    state=(*(Joint(f"joint_{number}") for number in range(1, 8)), _GRIPPER),
    actions=(*(Joint(f"joint_{number}", unit="command", kind="velocity") for number in range(1, 8)), _GRIPPER),
    cameras=(
        Camera("observation/exterior_image_1_left", "base_0_rgb"),
        Camera("observation/wrist_image_left", "left_wrist_0_rgb"),
        Camera("observation/exterior_image_2_left", None, required=False),
    ),
    control_hz=15.0,
    state_keys=("observation/joint_position", "observation/gripper_position"),
    asset_id="droid",
)
