"""The table of entries, trainbook's and the user's, by name."""

from registry import project, user_code
from registry.entries import ENTRIES
from registry.schema import ConfigError, TrainConfig
from robots.named import Named

_entries = Named("config", {config.name: config for config in ENTRIES}, ConfigError)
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
    """The names of all entries, sorted."""
    load_user_configs()
    return sorted(_entries)


def user_names() -> list[str]:
    """The names of the entries that do not ship with trainbook."""
    return [name for name in names() if _entries.is_users(name)]


def registered_by_user() -> list[TrainConfig]:
    """The user's entries so far. Unlike the other look-ups, this runs no file."""
    return [config for name, config in _entries.items() if _entries.is_users(name)]


def get(name: str) -> TrainConfig:
    """The entry called `name`. An unknown name raises a `ConfigError` that suggests near ones."""
    load_user_configs()
    return _entries.find(name, "`trainbook list` shows all.")


def register(config: TrainConfig) -> TrainConfig:
    """Add an entry, and return it so that variants can be made from it."""
    if not isinstance(config, TrainConfig):
        raise ConfigError(f"register takes a TrainConfig, not {type(config).__name__}.")
    return _entries.add(config.name, config)
