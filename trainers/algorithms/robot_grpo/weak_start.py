"""Starting weights that need no download: the config's model, trained on its data as the demo is."""

from pathlib import Path
from typing import cast

import attrs

import registry
from registry import code, places
from registry.flat import flat_fingerprint
from registry.schema import RobotConfig, Supervised, TrainConfig, WeightLoader
from registry.schema.weights import WEAK_START
from trainers.runs.run import Run


def is_wanted(config: TrainConfig) -> bool:
    return "imitate" in config.model.offers and config.weight_loader.params_path == WEAK_START


def find(config: RobotConfig) -> Path | None:
    """The checkpoint to start from, if its run has finished."""
    imitation = imitation_for(config)
    return Run.of(imitation).checkpoint if imitation.num_train_steps in Run.of(imitation).steps else None


def imitation_for(config: RobotConfig) -> TrainConfig:
    """The config of the imitation run that makes the weights, once for each model, dataset and seed."""
    demo = registry.get("demo")
    imitation = attrs.evolve(
        demo,
        name=config.name,
        backend=config.backend,
        model=config.model,
        weight_loader=WeightLoader(),
        data=config.data,
        algorithm=attrs.evolve(cast(Supervised, demo.algorithm), simulator=None),
        seed=config.seed,
        log_interval=500,
        wandb_enabled=False,
        resume_or_start=True,
        assets_base_dir=config.assets_base_dir,
    )
    identity = registry.fingerprint(imitation)
    if digests := code.digests(imitation):
        identity = flat_fingerprint({"values": identity, "digests": digests})
    folder = places.output(config.assets_base_dir, config.name, f"start-{identity[:8]}")
    return attrs.evolve(imitation, run_dir=str(folder))
