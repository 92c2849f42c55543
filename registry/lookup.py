"""The book itself: trainbook's entries and the user's, by name."""

from registry import project, user_code
from registry.entries import ENTRIES
from registry.schema import ConfigError, TrainConfig
from robots.errors import did_you_mean

_entries = {config.name: config for config in ENTRIES}
_registered_at: dict[str, str] = {}
_failures: list[ConfigError] = []  # kept, so that a half-run file is never taken for a whole one
_looked_for_project = False


def load_user_configs() -> None:
    """Run the user's config files, once. Every look-up does this first."""
    global _looked_for_project
    if not _looked_for_project:
        found = project.find()
        _looked_for_project = True  # before running them, as they look entries up too
        if found:
            try:
                user_code.load(found)
            except ConfigError as error:
                _failures.append(error)
    if _failures:
        raise _failures[0]


def names() -> list[str]:
    load_user_configs()
    return sorted(_entries)


def user_names() -> list[str]:
    """The entries that do not ship with trainbook."""
    return [name for name in names() if name in _registered_at]


def get(name: str) -> TrainConfig:
    load_user_configs()
    if name not in _entries:
        hint = did_you_mean(name, _entries) or " `trainbook list` shows all."
        raise ConfigError(f"No config is named {name!r}.{hint}")
    return _entries[name]


def register(config: TrainConfig) -> TrainConfig:
    """Add an entry, and return it so that variants can be made from it."""
    if not isinstance(config, TrainConfig):
        raise ConfigError(f"register takes a TrainConfig, not {type(config).__name__}.")
    if config.name in _entries:
        place = _registered_at.get(config.name, "trainbook itself")
        raise ConfigError(f"A config named {config.name!r} exists already, from {place}. Give this one another name.")
    _entries[config.name], _registered_at[config.name] = config, user_code.caller()
    return config
