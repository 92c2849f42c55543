"""The entries that need no download and no GPU."""

import attrs

from registry.schema import (
    PPO,
    ConstantSchedule,
    CosineSchedule,
    LeRobotData,
    Pi0Config,
    RobotGRPO,
    Supervised,
    TrainConfig,
    WeightLoader,
)
from registry.schema.data.interface import BUILTIN
from registry.schema.models.interface import BYTE_TOKENIZER
from registry.schema.weights import ENTRY, WEAK_START
from robots.catalog import POINTER

_STEPS = 3_000

_DEMO = TrainConfig(
    name="demo",
    description="A small pi0.5 learns to go to the named object in the built-in simulator. Minutes on a laptop.",
    model=Pi0Config(
        pi05=True,
        discrete_state_input=False,
        action_dim=2,
        action_horizon=4,
        dtype="float32",
        paligemma_variant="demo",
        action_expert_variant="demo",
        vision_variant="demo",
        image_size=56,
        tokenizer=BYTE_TOKENIZER,
        pytorch_compile_mode=None,
    ),
    data=LeRobotData(repo_id=f"{BUILTIN}reach", robot=POINTER, val_fraction=0.05),
    # Recolouring would change which object the instruction names, and cropping where it is.
    algorithm=Supervised(augment=False, simulator="reach"),
    lr_schedule=CosineSchedule(warmup_steps=50, peak_lr=1.5e-3, decay_steps=_STEPS, decay_lr=1e-4),
    num_train_steps=_STEPS,
    num_workers=1,
    frame_cache_gb=0.0,
    log_interval=100,
    eval_interval=500,
)

_GRPO = attrs.evolve(
    _DEMO,
    name="demo_grpo",
    description="That pi0.5 imitates a clumsy expert, and GRPO on success mends its aim. Minutes on a laptop.",
    backend="torch",
    weight_loader=WeightLoader(params_path=WEAK_START),
    data=LeRobotData(repo_id=f"{BUILTIN}clumsy_reach", robot=POINTER),
    algorithm=RobotGRPO(
        simulator="reach",
        parallel_episodes=128,
        episodes_per_step=256,
        max_episode_steps=12,
        actions_per_call=2,
        eval_episodes=256,
    ),
    lr_schedule=ConstantSchedule(peak_lr=1e-4),
    ema_decay=None,
    batch_size=384,
    num_train_steps=20,
    log_interval=1,
    eval_interval=5,
    save_interval=10,
)

_PPO = attrs.evolve(
    _GRPO,
    name="demo_ppo",
    description="That pi0.5 imitates a clumsy expert, and PPO on success mends its aim. Minutes on a laptop.",
    algorithm=PPO(
        simulator="reach",
        parallel_episodes=128,
        episodes_per_step=256,
        max_episode_steps=12,
        actions_per_call=2,
        eval_episodes=256,
        value_widths=(128, 64),
        value_lr=3e-3,
        critic_warmup_steps=1,
    ),
)

_CLUMSY = attrs.evolve(
    _DEMO,
    name="demo_clumsy",
    description="That pi0.5 imitates the clumsy expert. It is the first stage of demo_pipeline.",
    data=LeRobotData(repo_id=f"{BUILTIN}clumsy_reach", robot=POINTER, val_fraction=0.05),
    algorithm=Supervised(augment=False),
)

_PIPELINE = attrs.evolve(
    _GRPO,
    name="demo_pipeline",
    description="For `trainbook run`: demo_clumsy, then GRPO from its best checkpoint, then an evaluation.",
    weight_loader=WeightLoader(params_path=f"{ENTRY}demo_clumsy/best"),
    data=LeRobotData(robot=POINTER),
    evaluations=("reach",),
)

ENTRIES = (_DEMO, _GRPO, _PPO, _CLUMSY, _PIPELINE)
