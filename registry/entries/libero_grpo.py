"""RLinf's GRPO and PPO recipes on LIBERO. They are meant for one node of 8 GPUs."""

import attrs

from registry.schema import (
    PPO,
    AdamW,
    Assets,
    ConstantSchedule,
    CosineSchedule,
    LeRobotData,
    OpenVLAOFTConfig,
    Pi0Config,
    RobotGRPO,
    TrainConfig,
    WeightLoader,
)
from robots.catalog import LIBERO


def _openvla_oft(suite: str) -> TrainConfig:
    tasks = suite.removeprefix("libero_")
    return TrainConfig(
        name=f"{suite}_grpo_openvlaoft",
        description=f"RLinf's GRPO of all of OpenVLA-OFT on {tasks} LIBERO tasks: 4096 episodes a step.",
        backend="torch",
        model=OpenVLAOFTConfig(),
        weight_loader=WeightLoader(params_path=f"RLinf/RLinf-OpenVLAOFT-LIBERO-{tasks}-Base-Lora"),
        data=LeRobotData(robot=LIBERO, assets=Assets(asset_id=f"{suite}_no_noops_trajall")),
        algorithm=RobotGRPO(
            simulator=suite,
            episodes_per_step=4096,
            start_order="shuffled",
            max_episode_steps=512,
            actions_per_call=8,
            settle_gripper=0.0,
            reward_coef=5.0,
            min_group_reward=0.5,
            max_group_reward=4.5,
            reward_level="action",
            log_prob_level="token",
            clip_high=0.28,
        ),
        optimizer=AdamW(b2=0.999, weight_decay=0.01),
        lr_schedule=ConstantSchedule(peak_lr=2e-5),
        ema_decay=None,
        seed=1234,
        batch_size=16384,
        num_train_steps=1000,
        log_interval=1,
        eval_interval=25,
        save_interval=25,
    )


def _pi05(suite: str, steps: int, actions: int, flow_steps: int, noise: float, passes: int) -> TrainConfig:
    return TrainConfig(
        name=f"{suite}_grpo_pi05",
        description=f"RLinf's GRPO of pi0.5's action expert on {suite}: 512 episodes a step.",
        backend="torch",
        model=Pi0Config(pi05=True, action_horizon=10, discrete_state_input=False, freeze=("vision", "language_model")),
        weight_loader=WeightLoader(params_path="RLinf/RLinf-Pi05-LIBERO-SFT"),
        data=LeRobotData(robot=LIBERO),
        algorithm=RobotGRPO(
            simulator=suite,
            max_episode_steps=steps,
            actions_per_call=actions,
            flow_steps=flow_steps,
            noise_level=noise,
            min_group_reward=0.1,
            max_group_reward=0.9,
            passes_per_rollout=passes,
        ),
        optimizer=AdamW(weight_decay=0.01),
        lr_schedule=ConstantSchedule(peak_lr=5e-6),
        ema_decay=None,
        batch_size=2048,
        num_train_steps=1000,
        log_interval=1,
        eval_interval=40,
        save_interval=40,
    )


def _ppo(suite: str, steps: int, actions: int, flow_steps: int, noise: float, passes: int) -> TrainConfig:
    decaying = CosineSchedule(warmup_steps=0, peak_lr=5e-6, decay_steps=1000, decay_lr=5e-7)
    return attrs.evolve(
        grpo := _pi05(suite, steps, actions, flow_steps, noise, passes),
        name=f"{suite}_ppo_pi05",
        description=f"RLinf's PPO of pi0.5's action expert on {suite}: 512 episodes a step.",
        algorithm=PPO(
            simulator=suite,
            max_episode_steps=steps,
            actions_per_call=actions,
            flow_steps=flow_steps,
            noise_level=noise,
            passes_per_rollout=passes,
        ),
        lr_schedule=decaying if suite == "libero_10" else grpo.lr_schedule,
    )


ENTRIES = (
    _openvla_oft("libero_90"),
    _openvla_oft("libero_130"),
    _pi05("libero_spatial", steps=240, actions=5, flow_steps=3, noise=0.5, passes=1),
    _pi05("libero_object", steps=240, actions=5, flow_steps=5, noise=0.3, passes=1),
    _pi05("libero_goal", steps=320, actions=5, flow_steps=5, noise=0.3, passes=1),
    _pi05("libero_10", steps=480, actions=10, flow_steps=4, noise=0.5, passes=4),
    _ppo("libero_spatial", steps=240, actions=5, flow_steps=3, noise=0.5, passes=1),
    _ppo("libero_object", steps=240, actions=5, flow_steps=5, noise=0.3, passes=1),
    _ppo("libero_goal", steps=320, actions=5, flow_steps=5, noise=0.3, passes=4),
    _ppo("libero_10", steps=480, actions=10, flow_steps=5, noise=0.5, passes=4),
)
