"""Opening a checkpoint of any family, in any layout."""

from collections.abc import Collection, Iterator
from typing import Any, cast

import attrs
import numpy as np

import registry
from registry.schema import ModelConfig, TrainConfig, for_robots
from registry.schema.models.interface import PrecisionOrFp8
from robots.errors import UserError
from trainers.backends import interface as backends
from trainers.backends.interface import RunOptions
from trainers.checkpoint.folder import Checkpoint, PathLike
from trainers.checkpoint.store import CheckpointError
from trainers.models.interface import Family, PolicySpec, family_of
from trainers.models.layouts import Layout


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Open a checkpoint so that its arrays have the names of its family's leaves, whatever its layout."""
    checkpoint = Checkpoint(path)
    found = next(_recognised(checkpoint.shapes), None) if checkpoint.is_safetensors else None
    return Checkpoint(path, found[1].read) if found else checkpoint


def family_in(checkpoint: Checkpoint) -> Family:
    """The family that the checkpoint's config names, or else the one that knows the names of its arrays."""
    if checkpoint.config:
        return family_of(checkpoint.config.model)
    for family, _ in _recognised(checkpoint.shapes):
        return family
    raise CheckpointError(
        f"{checkpoint.folder} holds no robot policy that trainbook knows by the names of its tensors, such as "
        f"{next(iter(checkpoint.shapes), 'none')}. Give a checkpoint of pi0, pi0.5, pi0-FAST, ACT or OpenVLA-OFT."
    )


def read_params(path: PathLike) -> dict[str, np.ndarray]:
    """The served weights of a checkpoint by leaf name, such as `PaliGemma/llm/final_norm/scale`, as stored."""
    tree = open_checkpoint(path).params
    return {name.removeprefix("params/"): tree.read(name) for name in tree.paths}


def load_model(path: PathLike, backend: str | None = None, dtype: PrecisionOrFp8 | None = None) -> Any:
    """Open the served weights of a robot policy in any layout, as a `Model`, `FastModel` or `OpenVLAModel`.

    A module of your own comes as an object with `loss(batch)` and `predict(batch)`, on NumPy arrays.

    Args:
        backend: "jax" or "torch". The default is the first of these that is installed and has the model.
        dtype: "bfloat16", "float32", or for the pi0 family "float8". The default is the type in which it was trained.
    """
    checkpoint = open_checkpoint(path)
    return on_device(restore_policy(checkpoint, checkpoint.config), checkpoint, backend, dtype)


def restore_policy(checkpoint: Checkpoint, config: TrainConfig | None) -> PolicySpec:
    """The spec of the policy in a checkpoint, which must be of the family of `config` if one is given."""
    family = family_in(checkpoint)
    if checkpoint.config:
        for_robots(checkpoint.config)
    if config and type(family_of(config.model)) is not type(family):
        raise UserError(
            f"{checkpoint.folder} is not a model of {config.name}: it is {family.title}, not {config.model.title}. "
            "Pass --config with an entry of that kind."
        )
    return cast(PolicySpec, family.restore(checkpoint, config))


def on_device(spec: PolicySpec, checkpoint: Checkpoint, backend: str | None, dtype: PrecisionOrFp8 | None) -> Any:
    """Load the checkpoint's weights onto a backend's device, and return the loaded model."""
    if dtype:
        spec = attrs.evolve(spec, config=for_robots(registry.with_values(spec.config, {"model.dtype": dtype})))
    able = spec.backends
    backend = backend or next(filter(backends.is_installed, able), able[-1])
    backends.require(backend)
    if backend not in able:
        raise UserError(backends.only_on(spec.config.model.title, able))
    blueprint = spec.blueprint(RunOptions(backend=backend, served=True))
    return spec.loaded(backends.load(backend).network(blueprint, checkpoint.weights))


def _recognised(names: Collection[str]) -> Iterator[tuple[Family, Layout]]:
    for family in map(family_of, ModelConfig.registered.values()):
        yield from ((family, layout) for layout in family.layouts.values() if layout.recognises(names))
