"""Builds a user's module, and checks that it keeps the contract of `registry.ModuleConfig`."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from registry.schema import ModuleConfig
from registry.user_code import blaming
from robots.errors import UserError, abridged
from trainers.backends.interface import Blueprint, RunOptions
from trainers.core.batch import Batch
from trainers.core.leaves import Leaf
from trainers.core.pointers import resolve
from trainers.data.interface import DataSpec
from trainers.models.unprompted import for_predicting, made_up_batch


@attrs.frozen
class Arguments:
    """What a user's module is built from."""

    config: ModuleConfig
    data: DataSpec


class Trial(NamedTuple):
    """What one call of a module's method has shown. `shape` is None if the result was no array."""

    shape: tuple[int, ...] | None
    changes_buffers: bool
    keys_read: set[str]


class Examination(NamedTuple):
    """What examining a user's module has found.

    Attributes:
        aliases: For a leaf that has several names in a `state_dict`, all of them.
        loss: The trial of its `loss`, in training mode.
    """

    leaves: list[Leaf]
    aliases: Mapping[str, Sequence[str]]
    loss: Trial


class WatchedBatch(dict[str, Any]):
    """A batch that notes which of its keys are read."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.keys_read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.keys_read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def blueprint_of(
    arguments: Arguments, options: RunOptions, seed: int, leaves: Sequence[Leaf] = ()
) -> Blueprint[Arguments]:
    return Blueprint(
        leaves=leaves,
        builder=build,
        architecture=arguments,
        dtype=arguments.config.dtype,
        options=options,
        compile_mode=arguments.config.pytorch_compile_mode,
        plain=True,
        seed=seed,
    )


def build(blueprint: Blueprint[Arguments], **rngs: Any) -> Any:
    config, data = blueprint.architecture.config, blueprint.architecture.data
    return resolve(config.code_on(blueprint.options.backend))(config, data, **rngs)


def framework(backend: str) -> Any:
    """Import this family's `on_torch` or `on_jax`, by the backend's name."""
    return importlib.import_module(f"{__package__}.on_{backend}")


def examine(blueprint: Blueprint[Arguments]) -> Examination:
    """Build the module, and call its two methods on made-up samples. The first breach is raised as a `UserError`."""
    config, data, backend = blueprint.architecture.config, blueprint.architecture.data, blueprint.options.backend
    own, kind = framework(backend), resolve(config.code_on(backend))
    name = getattr(kind, "__name__", repr(kind))
    with blaming(f"{name}(config, data{', rngs=rngs' * (backend == 'jax')})"):
        module = own.plain.construct(blueprint)
        if not isinstance(module, own.MODULE):
            raise UserError(f"{name} must be a {own.MODULE_NAME}, as it is the on_{backend} of {config.type!r}.")
        leaves = own.plain.leaves_of(module)
    if not any(leaf.trained for leaf in leaves):
        raise UserError(f"{name} has no weights to train. Keep its layers in attributes of the module.")
    if lacking := [method for method in ("loss", "predict") if not callable(getattr(module, method, None))]:
        raise UserError(f"{name} lacks the method {' and '.join(lacking)}. Add {lacking[0]}(self, batch) to it.")

    chunk = (config.action_horizon, data.action_width)
    rows = min({3, 4, 5} - {*chunk})  # so that no other axis can pass for that of the rows
    batch = made_up_batch(data, config.action_horizon, rows)
    with blaming(f"{name}.predict"):
        predicted = own.trial(module, blueprint, "predict", for_predicting(batch), training=False)
    if predicted.shape != (rows, *chunk):
        raise UserError(
            f"{name}.predict must return actions [rows, action_horizon, action_width], which for {rows} rows is "
            f"{[rows, *chunk]}. It returned {_described(predicted)}."
        )
    with blaming(f"{name}.loss"):
        loss = own.trial(module, blueprint, "loss", batch, training=True)
    if (loss.shape or ())[:1] != (rows,):
        raise UserError(
            f"{name}.loss must return a value for each row, which for {rows} rows is [{rows}]. It returned "
            f"{_described(loss)}. Take the mean over the other axes only."
        )
    return Examination(leaves, own.aliases(module), loss)


def check_buffers(module: object, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Refuse a module whose buffers a call has given other shapes or types, as those would be cast back silently."""
    # One type of float may stand for another, as under bfloat16.
    old, new = (
        {name: (own.shape, "float" in str(own.dtype)) for name, own in arrays.items()} for arrays in (before, after)
    )
    if changed := sorted({name for name, _ in old.items() ^ new.items()}):
        raise UserError(
            f"{type(module).__name__} changes the shape or type of {abridged(changed)} when it is called. Make each "
            "buffer in the constructor, in the shape and type that it keeps."
        )


def _described(trial: Trial) -> str:
    return "no array" if trial.shape is None else f"the shape {list(trial.shape)}"
