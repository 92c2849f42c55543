"""The command `trainbook diff`."""

from collections.abc import Sequence
from typing import Literal

import registry
from registry import diff, history, snapshot
from registry.entries import ENTRIES
from registry.sources import load_flat
from robots.errors import Findings, UserError
from trainers.cli import review_formats
from trainers.cli.output import print_json
from trainers.cli.parameters import EntryName


def main(
    sides: tuple[EntryName, ...] = (),
    /,
    *,
    rev: str | None = None,
    exit_code: bool = False,
    format: Literal["text", "markdown", "json"] = "text",
) -> int:
    """Compare two configs, or all entries with a git revision.

    Args:
        sides: The two configs. Each is an entry, NAME@REVISION, a run or checkpoint folder, or a JSON file.
        rev: Compare all of this repository's entries with their snapshots at this git revision.
        exit_code: Exit with 1 if there are differences.
        format: Print the result for people, for a pull request or for programs.
    """
    if len(sides) != (2 if rev is None else 0):
        raise UserError("Give two configs, or --rev REVISION alone. See `trainbook diff --help`.")
    review = _of_pair(sides) if rev is None else _since(rev)
    if format == "json":
        print_json(review_formats.as_json(review))
    else:
        style = review_formats.Markdown() if format == "markdown" else review_formats.Text()
        print(style.render(review))
    return int(exit_code and bool(review))


def _of_pair(sources: Sequence[str]) -> diff.Review:
    findings, sides = Findings(), []
    for source in sources:
        with findings.check():
            sides.append(load_flat(source))
    findings.raise_if_any()
    return diff.review_pair(*sides)


def _since(revision: str) -> diff.Review:
    entries, folder = snapshot.tracked()
    bases = {config.name: registry.flatten(config) for config in ENTRIES}
    return diff.review(history.entries_at(revision, folder), entries, bases)
