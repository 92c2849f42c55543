"""The book itself: entries by name."""

from registry.entries import ENTRIES
from registry.schema import ConfigError, TrainConfig
from robots.errors import did_you_mean

_entries = {config.name: config for config in ENTRIES}


def names() -> list[str]:
    return sorted(_entries)


def get(name: str) -> TrainConfig:
    if name not in _entries:
        hint = did_you_mean(name, _entries) or f" Known: {', '.join(names()[:30])}."
        raise ConfigError(f"No config is named {name!r}.{hint}")
    return _entries[name]


def register(config: TrainConfig) -> TrainConfig:
    """Add an entry, and return it so that variants can be made from it."""
    if not isinstance(config, TrainConfig):
        raise ConfigError(f"register takes a TrainConfig, not {type(config).__name__}.")
    if config.name in _entries:
        raise ConfigError(f"A config named {config.name!r} exists already. Give this one another name.")
    _entries[config.name] = config
    return config
