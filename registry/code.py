"""The digests of the user's code that a config runs. Snapshots, diffs and runs keep them beside its values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import attrs

from registry import lookup, places
from registry.extensions import extensions_of
from registry.flat import CODE, Flat, affects_results, flatten
from registry.schema import TrainConfig
from registry.schema.data import transforms
from registry.schema.kinds import Kind
from registry.schema.models.interface import BackendName
from robots.code import InFile, digest
from robots.named import REWARDS

TRANSFORM = f"{CODE}transform."


def digests(config: TrainConfig) -> dict[str, str]:
    """A digest for each kind, transform, reward and simulator of the user's, by a path like `code.reward.NAME`.

    Whatever is not registered is left out, for the code that needs it to report.
    """
    return dict(sorted((f"{CODE}{noun}.{name}", found) for noun, name, found in _digests(config)))


def with_code(config: TrainConfig) -> Flat:
    """The config's flat values, and the digests of its code."""
    return dict(sorted((flatten(config) | digests(config)).items()))


def _digests(config: TrainConfig) -> Iterator[tuple[str, str, str]]:
    own, flat = extensions_of(config), flatten(config)
    for section, value in attrs.asdict(config, recurse=False).items():
        if isinstance(value, Kind) and value.type in own.kinds:
            pointers = (*map(value.code_on, get_args(BackendName)), getattr(type(value), "implementation", None))
            things: list[Any] = [pointer for pointer in pointers if pointer and not _is_ours(pointer)]
            kinds = [pointer if callable(pointer) or isinstance(pointer, str) else type(pointer) for pointer in things]
            yield section, value.type, digest(type(value), *kinds, ignored=("tiny", *attrs.fields_dict(type(value))))
    for item in config.data.own_transforms:
        if kind := own.transforms.get(name := transforms.name_of(item)):
            # The defaults of a transform that is only named are in no config, so they count as code.
            yield (
                "transform",
                name,
                digest(kind, ignored=() if isinstance(item, str) else [*transforms.values_of(item)]),
            )
    for name, suite in own.simulators.items() if affects_results("algorithm.simulator", flat) else ():
        yield "simulator", name, digest(suite.simulator)
    if reward := config.algorithm.reward_name:
        if reward != "auto" and reward not in REWARDS:
            lookup.load_user_configs()
        yield from [("reward", reward, digest(REWARDS[reward]))] if REWARDS.is_users(reward) else ()
    for file, function in config.algorithm.code_functions:
        if (path := Path(places.located(file)).expanduser()).is_file():
            yield "reward", function, digest(InFile(path.absolute(), function))


def _is_ours(pointer: Any) -> bool:
    return isinstance(pointer, str) and pointer.startswith("trainers.")
