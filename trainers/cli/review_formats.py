"""Writes the differences that `trainbook diff` found as text, Markdown or JSON."""

import re
from collections.abc import Sequence
from typing import Any

from registry.diff import Change, Review
from robots.errors import printable
from trainers.cli.output import styled, value_text

_NAMES_SHOWN = 30


def as_json(review: Review) -> dict[str, Any]:
    def with_entries(item: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return item | {"entries": names} if names else item

    def described(change: Change) -> dict[str, Any]:
        item = {"path": change.path, "old": change.old, "new": change.new, "affects_results": change.affects_results}
        return item | {"absent": change.absent} if change.absent else item

    others = {
        "consequences": [with_entries({"text": text}, names) for text, names in review.consequences.items()],
        "added": list(review.added),
        "removed": review.removed,
        "renamed": review.renamed,
    }
    changes = [with_entries(described(change), names) for change, names in review.changes]
    return {"changes": changes} | {key: value for key, value in others.items() if value}


class Text:
    """Writes a review for a terminal."""

    arrow = "->"

    def render(self, review: Review) -> str:
        sections = {
            "Changes that affect results": [self._change(*item) for item in review.changes if item[0].affects_results],
            "Consequences": [
                [self.item(self.warning(text)), *self._entries(names)] for text, names in review.consequences.items()
            ],
            "Added": [self._addition(name, like) for name, like in review.added.items()],
            "Removed": [[self.item(self.code(name, "red"))] for name in review.removed],
            "Renamed": [[self.item(self._move(old, new))] for old, new in review.renamed.items()],
            "Changes to operation only": [
                self._change(*item) for item in review.changes if not item[0].affects_results
            ],
        }
        blocks = [
            [self.heading(title), *(line for item in items for line in item)]
            for title, items in sections.items()
            if items
        ]
        return "\n\n".join(map("\n".join, blocks)) or "No differences."

    def heading(self, title: str) -> str:
        return styled(title, "bold")

    def warning(self, text: str) -> str:
        return styled(text, "yellow")

    def item(self, text: str, depth: int = 0) -> str:
        return "  " + "    " * depth + text

    def code(self, text: str, colour: str | None = None) -> str:
        """Escape a name or value. All text that a user wrote passes through this method."""
        return styled(printable(text), colour) if colour else printable(text)

    def _move(self, old: str, new: str) -> str:
        return f"{self.code(old, 'red')} {self.arrow} {self.code(new, 'green')}"

    def _change(self, change: Change, names: Sequence[str], depth: int = 0) -> list[str]:
        old, new = (
            "(absent)" if change.absent == side else value_text(getattr(change, side)) for side in ("old", "new")
        )
        # A robot is shown by its name. If that stays, show what in it changed.
        parts = _inner_changes(change.path, change.old, change.new) if old == new else [(change.path, old, new)]
        return [
            *(self.item(f"{self.code(path)}: {self._move(*sides)}", depth) for path, *sides in parts),
            *self._entries(names),
        ]

    def _entries(self, names: Sequence[str]) -> list[str]:
        more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        count = f"{len(names)} entries: " if len(names) > 1 else ""
        return [self.item(f"in {count}{', '.join(map(self.code, names[:_NAMES_SHOWN]))}{more}", 1)] if names else []

    def _addition(self, name: str, like: tuple[str, list[Change]] | None) -> list[str]:
        if like is None:
            return [self.item(self.code(name, "green"))]
        title = self.item(f"{self.code(name, 'green')}, like {self.code(like[0])}{' but for' * bool(like[1])}")
        return [title, *(line for change in like[1] for line in self._change(change, (), depth=1))]


class Markdown(Text):
    """Writes a review for a pull request, as lists of code spans. In a table, a `|` in a value would end its cell."""

    arrow = "→"

    def heading(self, title: str) -> str:
        return f"### {title}\n"

    def warning(self, text: str) -> str:
        return text

    def item(self, text: str, depth: int = 0) -> str:
        return "  " * depth + f"- {text}"

    def code(self, text: str, colour: str | None = None) -> str:
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        padding = " " * (len(fence) > 1)
        return fence + padding + printable(text) + padding + fence


def _inner_changes(path: str, old: Any, new: Any) -> list[tuple[str, str, str]]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [(path, value_text(old), value_text(new))] if old != new else []
    return [part for key in old | new for part in _inner_changes(f"{path}.{key}", old.get(key), new.get(key))]
