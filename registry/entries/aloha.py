"""openpi's ALOHA entries."""

import attrs

from registry.entries.common import starting_from, weights_of
from registry.schema import Cameras, LeRobotData, Pi0Config, TrainConfig
from robots.catalog import ALOHA

_DATA = LeRobotData(
    robot=ALOHA,
    state_keys=("observation.state",),
    action_sequence_keys=("action",),
    prompt_from_task=False,
    use_delta_joint_actions=True,
)


def _on_your_recording(name: str, checkpoint: str, *, pi05: bool = False, prompt: str | None = None) -> TrainConfig:
    config = TrainConfig(
        name=name,
        description=f"Fine-tune {checkpoint} on your ALOHA recording, given as --data.repo-id.",
        model=Pi0Config(pi05=pi05),
        data=attrs.evolve(_DATA, default_prompt=prompt),
        policy_metadata={"reset_pose": [0, -1.5, 1.5, 0, 0, 0]},
    )
    return starting_from(checkpoint, config)


_PEN_UNCAP = TrainConfig(
    name="pi0_aloha_pen_uncap",
    description="pi0 on the three-camera pen-uncapping recording.",
    data=attrs.evolve(
        _DATA,
        repo_id="physical-intelligence/aloha_pen_uncap_diverse",
        cameras=Cameras(
            base="observation.images.cam_high",
            left_wrist="observation.images.cam_left_wrist",
            right_wrist="observation.images.cam_right_wrist",
        ),
        default_prompt="uncap the pen",
    ),
    num_train_steps=20_000,
)

_PI05_PEN_UNCAP = attrs.evolve(
    _PEN_UNCAP,
    name="pi05_aloha_pen_uncap",
    description="pi0.5 on the three-camera pen-uncapping recording.",
    model=Pi0Config(pi05=True),
    batch_size=64,
)

_SIM = TrainConfig(
    name="pi0_aloha_sim",
    description="pi0 on the simulated cube transfer.",
    weight_loader=weights_of("pi0_base"),
    data=attrs.evolve(
        _DATA,
        repo_id="lerobot/aloha_sim_transfer_cube_human",
        cameras=Cameras(base="observation.images.top"),
        default_prompt="Transfer cube",
        use_delta_joint_actions=False,
    ),
    num_train_steps=20_000,
)

ENTRIES = (
    _on_your_recording("pi0_aloha", "pi0_base"),
    _on_your_recording("pi05_aloha", "pi05_base", pi05=True),
    _on_your_recording("pi0_aloha_towel", "pi0_aloha_towel", prompt="fold the towel"),
    _on_your_recording(
        "pi0_aloha_tupperware", "pi0_aloha_tupperware", prompt="open the tupperware and put the food on the plate"
    ),
    starting_from("pi0_base", _PEN_UNCAP),
    starting_from("pi05_base", _PI05_PEN_UNCAP),
    _SIM,
)
