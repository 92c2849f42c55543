"""The command `trainbook snapshot`."""

from registry import snapshot
from robots.errors import printable
from trainers.cli.output import print_json, styled
from trainers.cli.parameters import Format


def main(*, check: bool = False, format: Format = "text") -> int:
    """Write each entry's values to a text file, to be committed and reviewed.

    Args:
        check: Write nothing. If any snapshot is stale, print the diff and exit with 1.
    """
    entries, folder = snapshot.tracked()
    stale = snapshot.stale(entries, folder)
    if not check:
        snapshot.update(stale)

    if format == "json":
        print_json(
            {
                "folder": str(folder),
                "entries": len(entries),
                "stale" if check else "updated": [file.stem for file in stale],
            }
        )
    elif check and stale:
        for line in map(printable, snapshot.unified_diff(stale)):
            print(styled(line, {"-": "red", "+": "green"}.get(line[0], "bold")))
        print(f"\nStale snapshots: {len(stale)}. Run `trainbook snapshot`, and commit what it writes.")
    else:
        print(f"The snapshots in {folder} are up to date (entries: {len(entries)}, files changed: {len(stale)}).")
    return int(check and bool(stale))
