"""Starting weights that need no download: the config's model, trained on its data as the demo is."""

import logging
from collections.abc import Callable
from pathlib import Path

import attrs
from filelock import FileLock

import registry
from registry.schema import RobotConfig, TrainConfig, WeightLoader, for_imitation, for_robots
from registry.schema.model import WEAK_START
from trainers.runs.run import Run
from trainers.system import console

log = logging.getLogger(__name__)


def is_wanted(config: TrainConfig) -> bool:
    is_for_it = isinstance(config.algorithm, registry.RobotGRPO) and isinstance(config.model, registry.Pi0Config)
    return is_for_it and config.weight_loader.params_path == WEAK_START


def find(config: RobotConfig) -> Path | None:
    imitation = _imitation(config)
    return Run.of(imitation).checkpoint if imitation.num_train_steps in Run.of(imitation).steps else None


def make(config: TrainConfig, train: Callable[[TrainConfig], Run]) -> None:
    """Once for each model, dataset and seed. A launch that was stopped goes on where it was."""
    imitation = _imitation(for_robots(config))
    folder = Run.of(imitation).path
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.making"):
        if find(for_robots(config)) is None:
            with console.transcript(keep=False):
                log.info("First training the starting weights by imitation, in %s.", folder)
            train(imitation)


def _imitation(config: RobotConfig) -> TrainConfig:
    demo = registry.get("demo")
    imitation = attrs.evolve(
        demo,
        name=config.name,
        backend=config.backend,
        model=config.model,
        weight_loader=WeightLoader(),
        data=config.data,
        algorithm=attrs.evolve(for_imitation(demo).algorithm, simulator=None),
        seed=config.seed,
        log_interval=500,
        wandb_enabled=False,
        resume_or_start=True,
        assets_base_dir=config.assets_base_dir,
    )
    folder = Path(config.assets_base_dir).expanduser() / config.name / f"start-{registry.fingerprint(imitation)[:8]}"
    return attrs.evolve(imitation, run_dir=str(folder))
