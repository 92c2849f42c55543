"""`--tiny`: any entry at a size for a laptop."""

from typing import Any

import attrs

from registry.schema import (
    Assets,
    ConstantSchedule,
    CosineSchedule,
    LanguageConfig,
    OpenVLAOFTConfig,
    Pi0Config,
    Pi0FASTConfig,
    RobotConfig,
    RobotGRPO,
    RobotModel,
    Supervised,
    TrainConfig,
    WeightLoader,
    for_language,
    for_robots,
)
from registry.schema.data import BUILTIN, GENERATED
from registry.schema.model import BYTE_TOKENIZER, FITTED
from registry.schema.sizes import GEMMA_SIZES, GemmaVariant
from robots.suites import STAND_IN, SUITES


def tiny(config: TrainConfig) -> TrainConfig:
    """The same pipeline with a small fresh model and a generated dataset, named `<name>.tiny`. It downloads nothing."""
    small = _tiny_language(for_language(config)) if config.trains_language else _tiny_robot(for_robots(config))
    return attrs.evolve(
        small,
        name=f"{config.name.removesuffix('.tiny')}.tiny",
        weight_loader=WeightLoader(),
        micro_batch_size=None,
        log_interval=1,
    )


def _tiny_language(config: LanguageConfig) -> TrainConfig:
    """A random model is never right, so noise on the rewards gives it something to follow."""
    first = next(iter(config.data.train_files), "")
    sums = first if first.startswith(BUILTIN) else f"{BUILTIN}{'boxed' if first.endswith('.jsonl') else 'gsm8k'}_sums"
    algorithm = config.algorithm
    return attrs.evolve(
        config,
        model=attrs.evolve(config.model, dtype="float32", tokenizer_path=None, pytorch_compile_mode=None),
        data=attrs.evolve(config.data, train_files=(sums,), val_files=(f"{sums}/held_out",), revision=None, sha256=()),
        algorithm=attrs.evolve(
            algorithm,
            prompts_per_step=12,
            prompts_per_update=12 if algorithm.update_prompts == algorithm.prompts_per_step else 6,
            max_epochs=None,
            max_response_tokens=min(16, algorithm.max_response_tokens),
            reward_noise=0.5,
            val_prompts=24,
        ),
        lr_schedule=ConstantSchedule(peak_lr=1e-3),
        num_train_steps=3,
    )


def _tiny_model(model: RobotModel) -> RobotModel:
    def shrunk(variant: GemmaVariant) -> GemmaVariant:
        return "tiny_lora" if GEMMA_SIZES[variant].lora_rank else "tiny"

    own: dict[str, Any] = {"variant": "tiny"}
    if not isinstance(model, OpenVLAOFTConfig):
        own = {"paligemma_variant": shrunk(model.paligemma_variant), "vision_variant": "tiny", "image_size": 56}
    if isinstance(model, Pi0Config):
        own["action_expert_variant"] = shrunk(model.action_expert_variant)
    elif isinstance(model, Pi0FASTConfig):
        own["action_tokenizer"] = FITTED
    return attrs.evolve(
        model, **own, dtype="float32", tokenizer=BYTE_TOKENIZER, max_token_len=1024, pytorch_compile_mode=None
    )


def _tiny_algorithm(algorithm: Supervised | RobotGRPO) -> Supervised | RobotGRPO:
    """LIBERO downloads its assets, so a built-in simulator takes its place. Noise on the returns stands for success."""
    own: dict[str, Any] = {"eval_episodes": 4}
    if algorithm.simulator and not SUITES[algorithm.simulator].is_built_in:
        own["simulator"] = STAND_IN
    if isinstance(algorithm, RobotGRPO):
        own |= {"parallel_episodes": 4, "episodes_per_step": 8, "group_size": 4, "reward_noise": 0.5}
        own |= {"max_episode_steps": 3 * algorithm.actions_per_call, "min_group_reward": None, "max_group_reward": None}
    return attrs.evolve(algorithm, **own)


def _tiny_robot(config: RobotConfig) -> TrainConfig:
    repo_id = config.data.repo_id or ""
    data = attrs.evolve(
        config.data,
        repo_id=repo_id if repo_id.startswith(BUILTIN) else GENERATED,
        revision=None,
        sha256=(),
        extra_repo_ids=(),
        weights=(),
        episodes=(),
        exclude_episodes=(),
        statistics="auto",
        assets=Assets(),
    )
    return attrs.evolve(
        config,
        model=_tiny_model(config.model),
        data=data,
        algorithm=_tiny_algorithm(config.algorithm),
        lr_schedule=CosineSchedule(warmup_steps=0, peak_lr=1e-3, decay_lr=1e-3),
        ema_decay=None if config.ema_decay is None else 0.9,
        batch_size=12,
        num_train_steps=5,
        frame_cache_gb=0.0,
    )
