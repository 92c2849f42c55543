"""A lab's own robot, transform and entries."""

import attrs
import numpy as np

import registry
from robots import Camera, Joint, Robot, catalog, transforms

JOINTS = (
    Joint("shoulder_pan", unit="deg"),
    Joint("shoulder_lift", unit="deg"),
    Joint("elbow", unit="deg"),
    Joint("wrist", unit="deg"),
    Joint("gripper", unit="fraction", kind="gripper"),
)
DESK_ARM = catalog.register(
    Robot(
        name="desk_arm",
        state=JOINTS,
        actions=JOINTS,
        cameras=(Camera("images/front", "base_0_rgb"), Camera("images/wrist", "left_wrist_0_rgb")),
        control_hz=30.0,
    )
)


@transforms.register("degrees_to_radians")
class DegreesToRadians(transforms.Transform):
    def forward(self, sample):
        for key in sample.keys() & {"state", "actions"}:
            sample[key][..., :-1] = np.deg2rad(sample[key][..., :-1])
        return sample

    def inverse(self, sample):
        sample["actions"][..., :-1] = np.rad2deg(sample["actions"][..., :-1])
        return sample


# What the lab's experiments share. It is not registered itself.
base = registry.get("pi05_lerobot")
DESK = attrs.evolve(
    base,
    model=attrs.evolve(base.model, action_horizon=30),
    data=attrs.evolve(base.data, robot=DESK_ARM, transforms=("degrees_to_radians",), val_fraction=0.1),
    lr_schedule=registry.CosineSchedule(decay_steps=10_000),
    num_train_steps=10_000,
)

for task in ("stack_cups", "sort_pens"):
    data = attrs.evolve(DESK.data, repo_id=f"./recordings/{task}")
    registry.register(attrs.evolve(DESK, name=task, description=f"pi0.5 on the desk arm: {task}.", data=data))
