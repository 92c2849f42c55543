"""`--tiny`: any entry at a size for a laptop."""

import attrs

from registry.schema import Assets, CosineSchedule, TrainConfig, WeightLoader
from registry.schema.data import BUILTIN, GENERATED
from registry.schema.model import BYTE_TOKENIZER
from registry.schema.sizes import GEMMA_SIZES, GemmaVariant


def tiny(config: TrainConfig) -> TrainConfig:
    """The same pipeline with a small fresh model and a generated dataset, named `<name>.tiny`. It downloads nothing."""

    def shrunk(variant: GemmaVariant) -> GemmaVariant:
        return "tiny_lora" if GEMMA_SIZES[variant].lora_rank else "tiny"

    model = attrs.evolve(
        config.model,
        paligemma_variant=shrunk(config.model.paligemma_variant),
        action_expert_variant=shrunk(config.model.action_expert_variant),
        vision_variant="tiny",
        image_size=56,
        dtype="float32",
        tokenizer=BYTE_TOKENIZER,
        max_token_len=1024,
        pytorch_compile_mode=None,
    )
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
        name=f"{config.name.removesuffix('.tiny')}.tiny",
        model=model,
        weight_loader=WeightLoader(),
        data=data,
        algorithm=attrs.evolve(config.algorithm, eval_episodes=4),
        lr_schedule=CosineSchedule(warmup_steps=0, peak_lr=1e-3, decay_lr=1e-3),
        ema_decay=None if config.ema_decay is None else 0.9,
        batch_size=12,
        micro_batch_size=None,
        num_train_steps=5,
        log_interval=1,
        frame_cache_gb=0.0,
    )
