"""The user's own code that a config depends on, in a form that can be sent to another process."""

from collections.abc import Mapping
from typing import Any

import attrs

from registry import lookup
from registry.schema import TrainConfig
from registry.schema.data.transforms import name_of
from registry.schema.kinds import Kind, forget_derived_tables
from robots.named import TRANSFORMS
from robots.suites import SUITES, Suite


@attrs.frozen(kw_only=True)
class Extensions:
    """A user's kinds, transforms and simulators, by name. A reward travels in its run's ingredients instead."""

    kinds: Mapping[str, type[Kind]]
    transforms: Mapping[str, Any]
    simulators: Mapping[str, Suite]

    def adopt(self) -> None:
        """Register the extensions in this process, which has not run the user's files."""
        for name, kind in self.kinds.items():
            kind.registered.adopt({name: kind})
        forget_derived_tables()
        TRANSFORMS.adopt(self.transforms)
        SUITES.adopt(self.simulators)


def extensions_of(config: TrainConfig) -> Extensions:
    """The kinds, transforms and simulators of the user's that `config` uses, ready to be sent to another process.

    If the config names something unknown, the user's files are run first. A name that is still unknown then is left
    out, for the code that needs it to report.
    """
    transforms, simulators = [*map(name_of, config.data.own_transforms)], config.algorithm.simulator_names
    if not (set(transforms) <= TRANSFORMS.keys() and set(simulators) <= SUITES.keys()):
        lookup.load_user_configs()
    sections = [value for value in attrs.astuple(config, recurse=False) if isinstance(value, Kind)]
    return Extensions(
        kinds={own.type: type(own) for own in sections if own.registered.is_users(own.type)},
        transforms={name: TRANSFORMS[name] for name in transforms if name in TRANSFORMS},
        simulators={name: SUITES[name] for name in simulators if SUITES.is_users(name)},
    )
