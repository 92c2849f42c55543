from collections.abc import Sequence

from registry import snapshot
from trainers.cli.arguments import Parser
from trainers.cli.output import print_json, printable, styled


def parser() -> Parser:
    parser = Parser("snapshot", formats=["json"])
    parser.add_argument(
        "--check", action="store_true", help="write nothing; print the diff and exit with 1 if any is stale"
    )
    return parser


def main(args: Sequence[str]) -> int:
    options = parser().parse_args(args)
    entries, folder = snapshot.tracked()
    stale = snapshot.stale(entries, folder)
    if not options.check:
        snapshot.update(stale)

    if options.format == "json":
        print_json(
            {
                "folder": str(folder),
                "entries": len(entries),
                "stale" if options.check else "updated": [file.stem for file in stale],
            }
        )
    elif options.check and stale:
        for line in map(printable, snapshot.unified_diff(stale)):
            print(styled(line, {"-": "red", "+": "green"}.get(line[0], "bold")))
        print(f"\nStale snapshots: {len(stale)}. Run `trainbook snapshot`, and commit what it writes.")
    else:
        print(f"The snapshots in {folder} are up to date (entries: {len(entries)}, files changed: {len(stale)}).")
    return int(options.check and bool(stale))
