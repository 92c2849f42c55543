"""ACT on any recording, and in its paper's two simulated tasks."""

import attrs

from registry.schema import ACTConfig, AdamW, ConstantSchedule, CosineSchedule, LeRobotData, Supervised, TrainConfig
from registry.schema.data.interface import BUILTIN
from robots.catalog import ALOHA

_STEPS = 8_000
_IMITATION = Supervised(augment=False, mask_padded_steps=True)

_LEROBOT = TrainConfig(
    name="act_lerobot",
    description="ACT on any LeRobot dataset, given as --data.repo-id. It needs a small GPU, or none.",
    backend="torch",
    model=ACTConfig(dtype="float32"),  # bfloat16 is far slower on most processors, and on cards before Ampere
    data=LeRobotData(adapt_to_pi=False, val_fraction=0.1),
    algorithm=_IMITATION,
    optimizer=AdamW(b2=0.999, weight_decay=1e-4, clip_gradient_norm=10.0),
    lr_schedule=ConstantSchedule(peak_lr=1e-5),
    ema_decay=None,
    batch_size=8,
    num_train_steps=100_000,
    keep_period=20_000,
)


def _simulated(task: str) -> TrainConfig:
    data = LeRobotData(repo_id=f"{BUILTIN}aloha_{task}", expert_episodes=50, robot=ALOHA, adapt_to_pi=False)
    return attrs.evolve(
        _LEROBOT,
        name=f"act_aloha_sim_{task}",
        description=f"ACT on 50 scripted episodes of the simulator aloha_{task}, which it records first.",
        model=ACTConfig(),
        data=attrs.evolve(data, val_fraction=0.04, split_seed=0),
        algorithm=attrs.evolve(_IMITATION, simulator=f"aloha_{task}", eval_episodes=50),
        lr_schedule=CosineSchedule(warmup_steps=500, peak_lr=1e-4, decay_steps=_STEPS, decay_lr=1e-6),
        num_train_steps=_STEPS,
        eval_interval=_STEPS,
        save_interval=_STEPS // 2,
        num_workers=4,
    )


ENTRIES = (_LEROBOT, _simulated("transfer_cube"), _simulated("insertion"))
