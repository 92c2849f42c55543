"""The command `trainbook lineage`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from robots.errors import UserError, printable
from trainers.cli.output import print_json
from trainers.cli.parameters import Format

if TYPE_CHECKING:
    from trainers.checkpoint.manifest import Link


def main(path: str, /, *, format: Format = "text") -> None:
    """Show the chain of runs, data and commits that has led to a checkpoint.

    Args:
        path: A checkpoint, a run, or a copy that `convert` has written.
    """
    from trainers.checkpoint import lineage, names
    from trainers.checkpoint.folder import Checkpoint

    if not (links := lineage.of(folder := Checkpoint(names.fetched(path)).folder)):
        raise UserError(
            f"{folder} does not record where its weights come from. Give a checkpoint that trainbook trained."
        )
    if format == "json":
        print_json(links)
    else:
        print(*(printable(line) for number, link in enumerate(links, 1) for line in _lines(number, link)), sep="\n")


def _lines(number: int, link: "Link") -> Iterator[str]:
    yield f"{number}. " + (
        f"{link['run']}, up to step {link.get('step')}" if "run" in link else str(link.get("source"))
    )
    if "run" in link:
        yield f"     data:    {', '.join(link.get('datasets', ()))} (digest {link.get('data_fingerprint')})"
        edited = ", with uncommitted changes" * bool(link.get("has_uncommitted_changes"))
        yield f"     commit:  {link.get('commit') or 'none recorded'}{edited}"
    if "sha256" in link:
        yield f"     weights: sha256 {link['sha256']}"
