"""Entries for any LeRobot dataset: the robot is read from its metadata, and actions are learned as recorded."""

from registry.entries.common import weights_of, with_lora
from registry.schema import Pi0Config, TrainConfig

_PI05 = TrainConfig(
    name="pi05_lerobot",
    description="pi0.5 on any LeRobot dataset, given as --data.repo-id.",
    model=Pi0Config(pi05=True),
    weight_loader=weights_of("pi05_base"),
)

ENTRIES = (_PI05, with_lora(_PI05, "pi05_lerobot_lora", "pi0.5 with LoRA on any LeRobot dataset."))
