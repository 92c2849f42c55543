"""openpi's DROID entries, on recordings in the LeRobot format."""

import attrs

from registry.entries.common import starting_from
from registry.schema import Cameras, LeRobotData, Pi0Config, Pi0FASTConfig, TrainConfig
from robots.catalog import DROID

_DATA = LeRobotData(
    robot=DROID,
    cameras=Cameras(base="exterior_image_1_left", left_wrist="wrist_image_left"),
    state_keys=("joint_position", "gripper_position"),
    action_sequence_keys=("actions",),
)

_PI0 = TrainConfig(
    name="pi0_droid",
    description="Fine-tune pi0_droid on your DROID recording, given as --data.repo-id.",
    model=Pi0Config(action_horizon=10),
    data=_DATA,
)

_FAST = TrainConfig(
    name="pi0_fast_droid",
    description="Fine-tune pi0_fast_droid on your DROID recording, given as --data.repo-id.",
    # It was trained with a second view of the scene, here black, before the wrist's.
    model=Pi0FASTConfig(action_dim=8, action_horizon=10, camera_names=("base_0_rgb", "wrist_0_rgb", "base_1_rgb")),
    data=_DATA,
)

_PI05 = TrainConfig(
    name="pi05_droid",
    description="Fine-tune pi05_droid on your DROID recording, given as --data.repo-id.",
    model=Pi0Config(pi05=True, action_horizon=15),
    data=_DATA,
)

_FINETUNE = TrainConfig(
    name="pi05_droid_finetune",
    description="openpi's recipe for pi05_droid on a small DROID recording of your own.",
    model=Pi0Config(pi05=True, action_horizon=16),
    data=attrs.evolve(_DATA, repo_id="your_hf_username/my_droid_dataset"),
    num_train_steps=20_000,
)

ENTRIES = (
    starting_from("pi0_droid", _PI0),
    starting_from("pi0_fast_droid", _FAST),
    starting_from("pi05_droid", _PI05),
    starting_from("pi05_droid", _FINETUNE),
)
