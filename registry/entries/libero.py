"""The LIBERO entries of openpi, and the fine-tune of RLinf."""

import attrs

from registry.entries.common import weights_of, with_lora
from registry.schema import Cameras, CosineSchedule, LeRobotData, Pi0Config, Pi0FASTConfig, TrainConfig
from robots.catalog import LIBERO

_DATA = LeRobotData(
    repo_id="physical-intelligence/libero",
    robot=LIBERO,
    cameras=Cameras(base="image", left_wrist="wrist_image"),
    state_keys=("state",),
    action_sequence_keys=("actions",),
)

_PI0 = TrainConfig(
    name="pi0_libero",
    description="pi0 on the four LIBERO suites.",
    weight_loader=weights_of("pi0_base"),
    # The actions are displacements already, but the published checkpoints were trained with the subtraction.
    data=attrs.evolve(_DATA, use_delta_joint_actions=True),
)

_FAST = attrs.evolve(
    _PI0,
    name="pi0_fast_libero",
    description="pi0-FAST on the four LIBERO suites.",
    model=Pi0FASTConfig(action_dim=7, action_horizon=10, max_token_len=180),
    weight_loader=weights_of("pi0_fast_base"),
)

_PI05 = TrainConfig(
    name="pi05_libero",
    description="pi0.5 on the four LIBERO suites. The model sees no state.",
    model=Pi0Config(pi05=True, action_horizon=10, discrete_state_input=False),
    weight_loader=weights_of("pi05_base"),
    data=_DATA,
    lr_schedule=CosineSchedule(warmup_steps=10_000, peak_lr=5e-5, decay_steps=1_000_000, decay_lr=5e-5),
    ema_decay=0.999,
    batch_size=256,
)

_SFT = attrs.evolve(
    _PI05,
    name="libero_sft",
    description="RLinf's pi0.5 fine-tune on LIBERO. Its batch is 32 samples on each of 8 GPUs.",
    backend="torch",
    lr_schedule=CosineSchedule(),
    ema_decay=None,
)

ENTRIES = (
    _PI0,
    with_lora(_PI0, "pi0_libero_low_mem_finetune", "pi0 with LoRA on the four LIBERO suites."),
    _FAST,
    with_lora(_FAST, "pi0_fast_libero_low_mem_finetune", "pi0-FAST with LoRA on the four LIBERO suites."),
    _PI05,
    _SFT,
    with_lora(_SFT, "libero_sft_lora", "RLinf's pi0.5 fine-tune on LIBERO, with LoRA."),
)
