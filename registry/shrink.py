"""Shrinks any entry to a size for a laptop, for `--tiny`."""

import attrs

from registry.schema import TrainConfig, WeightLoader
from registry.schema.algorithms.interface import stand_in


def tiny(config: TrainConfig) -> TrainConfig:
    """The config as `--tiny` runs it: the same pipeline with a small fresh model and generated data.

    It is named `<name>.tiny`, and downloads nothing.
    """
    return attrs.evolve(
        config,
        name=f"{config.name.removesuffix('.tiny')}.tiny",
        model=config.model.tiny(),
        weight_loader=WeightLoader(),
        data=config.data.tiny(),
        algorithm=config.algorithm.tiny(),
        evaluations=tuple(map(stand_in, config.evaluations)),
        ema_decay=None if config.ema_decay is None else 0.9,
        micro_batch_size=None,
        log_interval=1,
        **config.algorithm.tiny_run(),
    )
