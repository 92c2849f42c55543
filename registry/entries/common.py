"""What several families of entries share: openpi's published checkpoints, and its LoRA recipe."""

import attrs

from registry.schema import Assets, Pi0Config, Pi0Family, TrainConfig, WeightLoader, for_robots
from robots.spec import Robot

_CHECKPOINTS = "gs://openpi-assets/checkpoints"


def weights_of(checkpoint: str) -> WeightLoader:
    return WeightLoader(params_path=f"{_CHECKPOINTS}/{checkpoint}/params")


def statistics_of(checkpoint: str, robot: Robot) -> Assets:
    return Assets(assets_dir=f"{_CHECKPOINTS}/{checkpoint}/assets", asset_id=robot.asset_id)


def starting_from(checkpoint: str, config: TrainConfig) -> TrainConfig:
    """The config, set to start from a published checkpoint and from that checkpoint's statistics for its robot."""
    config = for_robots(config)
    assert config.data.robot is not None
    data = attrs.evolve(config.data, assets=statistics_of(checkpoint, config.data.robot))
    return attrs.evolve(config, weight_loader=weights_of(checkpoint), data=data)


def with_lora(config: TrainConfig, name: str, description: str) -> TrainConfig:
    """A variant of `config` with LoRA adapters on the frozen transformers, and no EMA.

    The vision tower and the projections still train in full.
    """
    assert isinstance(config.model, Pi0Family)
    model = attrs.evolve(config.model, paligemma_variant="gemma_2b_lora", freeze=("language_model",))
    if isinstance(model, Pi0Config):
        model = attrs.evolve(model, action_expert_variant="gemma_300m_lora", freeze=(*model.freeze, "action_expert"))
    return attrs.evolve(config, name=name, description=description, model=model, ema_decay=None)
