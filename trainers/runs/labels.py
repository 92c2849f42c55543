"""A run's tags and notes: those of its config, with the changes that `trainbook tag` has made since."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robots.files import write_json
from trainers.checkpoint.names import json_object

FILE_NAME = "labels.json"


def of(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """The `tags` and `notes` of the run in `folder`, whose flat config is `values`, and the `step_tags` by step."""
    stored = json_object(folder / FILE_NAME)
    tags = dict.fromkeys(values.get("tags") or (), True) | stored.get("run", {})
    return {
        "tags": [tag for tag, is_set in tags.items() if is_set],
        "notes": stored.get("notes", values.get("notes")),
        "step_tags": step_tags(folder, stored),
    }


def step_tags(folder: Path, stored: Mapping[str, Any] | None = None) -> dict[str, list[str]]:
    """The tags of each checkpoint that has any."""
    stored = json_object(folder / FILE_NAME) if stored is None else stored
    tags = {step: [tag for tag, is_set in own.items() if is_set] for step, own in stored.items() if step.isdecimal()}
    return {step: own for step, own in tags.items() if own}


def change(folder: Path, step: str | None, tags: Sequence[str], *, is_set: bool, notes: str | None) -> None:
    """Add or remove tags of the run or of one of its steps, and replace the run's notes unless `notes` is None."""
    stored, key = json_object(folder / FILE_NAME), step or "run"
    stored[key] = stored.get(key, {}) | dict.fromkeys(tags, is_set)
    write_json(folder / FILE_NAME, stored | ({} if notes is None else {"notes": notes}))
