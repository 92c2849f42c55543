"""Differences between configs, and between two states of a whole registry."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from registry.consequences import consequences
from registry.flat import CODE, Flat, affects_results, flat_fingerprint, with_values
from registry.schema import TrainConfig


@attrs.frozen
class Change:
    """One value that differs between two configs.

    If a side lacks the field, `absent` names it and its value is None.
    """

    path: str
    old: Any
    new: Any
    absent: Literal["old", "new"] | None = None
    affects_results: bool = attrs.Factory(lambda self: affects_results(self.path), takes_self=True)


def changes(old: Flat, new: Flat) -> list[Change]:
    """The differences between two flat configs. Changes that affect results come first.

    A digest of code that only one side has is no difference: that side does not use the code, or has no record of it.
    """
    found = [
        Change(
            path,
            old.get(path),
            new.get(path),
            "old" if path not in old else "new" if path not in new else None,
            affects_results(path, new if path in new else old),
        )
        for path in old.keys() | new.keys()
        if (old[path] != new[path] if path in old and path in new else not path.startswith(CODE))
    ]
    return sorted(found, key=_order)


def apply(config: TrainConfig, differences: Iterable[Change]) -> TrainConfig:
    """A copy of `config` with the changes made.

    A field that the new side lacks goes when its section's kind changes.
    """
    values = {change.path: change.new for change in differences if change.absent != "new"}
    return with_values(
        config, {path: value for path, value in values.items() if not path.startswith(CODE)}, follow=False
    )


@attrs.frozen(kw_only=True)
class Review:
    """The differences between two registries, for a reviewer.

    Each change and consequence stands once, with all the entries that it hits.

    Attributes:
        added: For each new entry, the nearest known one and how it differs from that, if one was looked for.
        renamed: The new name of each entry whose results stay the same under it.
    """

    changes: list[tuple[Change, list[str]]]
    consequences: dict[str, list[str]]
    added: dict[str, tuple[str, list[Change]] | None] = attrs.Factory(dict)
    removed: list[str] = attrs.Factory(list)
    renamed: dict[str, str] = attrs.Factory(dict)

    def __bool__(self) -> bool:
        return bool(self.changes or self.added or self.removed or self.renamed)


def review_pair(old: Flat, new: Flat) -> Review:
    return Review(
        changes=[(change, []) for change in changes(old, new)],
        consequences={text: [] for text in consequences(old, new)},
    )


def review(old: Mapping[str, Flat], new: Mapping[str, Flat], bases: Mapping[str, Flat]) -> Review:
    """Compare two registries. `bases` are further entries that a new one may be a variant of."""
    added, removed = sorted(new.keys() - old.keys()), sorted(old.keys() - new.keys())
    gone = {flat_fingerprint(old[name]): name for name in removed}
    renamed = {gone.pop(key): name for name in added if (key := flat_fingerprint(new[name])) in gone}
    added = [name for name in added if name not in renamed.values()]

    grouped: dict[str, tuple[Change, list[str]]] = {}
    effects = defaultdict(list)
    for was, name in sorted(({name: name for name in old.keys() & new.keys()} | renamed).items()):
        for change in _besides_the_name(changes(old[was], new[name])):
            grouped.setdefault(json.dumps(attrs.astuple(change), sort_keys=True), (change, []))[1].append(name)
        for text in consequences(old[was], new[name]):
            effects[text].append(name)

    known = {name: flat for name, flat in {**bases, **new}.items() if name not in added}
    return Review(
        changes=sorted(grouped.values(), key=lambda item: _order(item[0])),
        consequences=dict(effects),
        added={name: _nearest(new[name], known) if len(added) <= 20 else None for name in added},
        removed=[name for name in removed if name not in renamed],
        renamed=renamed,
    )


def _nearest(flat: Flat, known: Mapping[str, Flat]) -> tuple[str, list[Change]] | None:
    name = min(
        known, key=lambda name: sum(known[name].get(path) != value for path, value in flat.items()), default=None
    )
    return None if name is None else (name, _besides_the_name(changes(known[name], flat)))


def _besides_the_name(differences: Iterable[Change]) -> list[Change]:
    return [change for change in differences if change.path != "name"]


def _order(change: Change) -> tuple[bool, str]:
    return not change.affects_results, change.path
