from collections.abc import Sequence

import registry
from registry import diff, history, snapshot
from registry.entries import ENTRIES
from registry.sources import load_flat
from robots.errors import Findings
from trainers.cli import review_formats
from trainers.cli.arguments import Parser
from trainers.cli.output import print_json


def parser() -> Parser:
    parser = Parser("diff", formats=["markdown", "json"])
    parser.add_argument(
        "sides", nargs="*", metavar="A B", help="entries, NAME@REVISION, run or checkpoint folders, or JSON files"
    )
    parser.add_argument("--rev", help="compare all of this repository's entries with their snapshots at a git revision")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if there are differences")
    return parser


def main(args: Sequence[str]) -> int:
    options = parser().parse_intermixed_args(args)
    if len(options.sides) != (2 if options.rev is None else 0):
        parser().error("Give two configs, or --rev REVISION alone")
    review = _of_pair(options.sides) if options.rev is None else _since(options.rev)
    if options.format == "json":
        print_json(review_formats.as_json(review))
    else:
        style = review_formats.Markdown() if options.format == "markdown" else review_formats.Text()
        print(style.render(review))
    return int(options.exit_code and bool(review))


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
