"""The checks of preflight that hold for every algorithm. Each yields or raises its problems, with their fixes."""

import os
import shutil
from collections.abc import Iterator

import numpy as np

import registry
from registry.schema import TrainConfig
from registry.schema.data.transforms import name_of
from robots.errors import Findings, UserError
from robots.files import draft_of, nearest_existing, publish_folder
from robots.named import LIST_THE_FILE, TRANSFORMS
from trainers.algorithms.interface import algorithm_of
from trainers.backends import interface as backends
from trainers.checkpoint.store import Entry, Tree, write_tree
from trainers.core import cluster
from trainers.core.leaves import Leaf
from trainers.core.search import PLACEHOLDER
from trainers.runs.run import Run, folder_flag


def placeholders(config: TrainConfig) -> Iterator[str]:
    for path, value in registry.flatten(config).items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and path != "description" and PLACEHOLDER.search(text):
                yield f"{path} is still the placeholder {text}. Pass --{path.replace('_', '-')} with the real one."


def devices(config: TrainConfig) -> Iterator[str]:
    """Check the config against its devices. If their number is not known yet, the fewest that it could run on count."""
    yield from cluster.problems(config)
    if config.backend == "torch" and config.fsdp_devices > 1 and not cluster.is_wanted(config):
        yield (
            f"Torch drives one device a process, and fsdp_devices={config.fsdp_devices}. Pass --cluster.workers "
            f"{config.fsdp_devices}, or --fsdp-devices 1."
        )
    yield from misfits(config, config.cluster.workers or config.fsdp_devices)


def misfits(config: TrainConfig, devices: int) -> Iterator[str]:
    """Why the config cannot run on so many devices."""
    if devices % config.fsdp_devices:
        yield (
            f"fsdp_devices={config.fsdp_devices} does not divide the number of devices, {devices}. Pass "
            f"--fsdp-devices {devices}, or --cluster.workers with a multiple of {config.fsdp_devices}."
        )
    yield from algorithm_of(config).misfits(config, devices)


def backend(config: TrainConfig) -> Iterator[str]:
    """Check that the algorithm and the model both exist in the config's framework, and that it is installed."""
    if lacking := [section for section in (config.algorithm, config.model) if config.backend not in section.backends]:
        yield backends.only_on(lacking[0].title, lacking[0].backends)
    backends.require(config.backend)


def transforms(config: TrainConfig) -> Iterator[str]:
    registry.extensions_of(config)  # runs the user's files, if it names something that is not registered yet
    findings = Findings()
    for name in map(name_of, config.data.own_transforms):
        with findings.check():
            TRANSFORMS.find(name, LIST_THE_FILE)
    yield from findings.problems


def writable(config: TrainConfig, run: Run) -> Iterator[str]:
    existing = nearest_existing(run.path)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield f"Cannot create {run.path}: {existing} is not a writable folder. Pass another {folder_flag(config)}."


def try_saving(config: TrainConfig) -> None:
    """Save a small array where the run will be, read it back and remove it. The first real save may be hours away."""
    existing = nearest_existing(Run.of(config).path)
    probe, leaf = draft_of(existing / "probe"), Leaf(name="probe", slice_shape=(4,), num_layers=2)
    try:
        records = write_tree(probe / "draft", [Entry(leaf.name, leaf, lambda _: np.ones(leaf.slice_shape, np.float32))])
        publish_folder(probe / "draft", probe / "whole")
        Tree(probe / "whole", records).verify(leaf.name)
    except (OSError, UserError) as error:
        raise UserError(
            f"A checkpoint cannot be saved in {existing}: {str(error).rstrip('.')}. Make room there, or pass another "
            f"{folder_flag(config)}."
        ) from error
    finally:
        shutil.rmtree(probe, ignore_errors=True)
