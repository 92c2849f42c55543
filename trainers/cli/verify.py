"""The command `trainbook verify`."""

from pathlib import Path

from robots.errors import printable
from trainers.cli.output import print_json
from trainers.cli.parameters import Format


def main(path: Path, /, *, format: Format = "text") -> int:
    """Check a checkpoint against its checksums, or that a run is complete.

    The exit status is 0 only if nothing is wrong.

    Args:
        path: The folder of a run or of one checkpoint.
    """
    from trainers.runs.verification import verify

    verdict = verify(path.expanduser())
    if format == "json":
        checkpoints = [str(folder) for folder in verdict.checkpoints]
        print_json(
            {
                "path": str(verdict.path),
                "ok": not verdict.problems,
                "checkpoints": checkpoints,
                "problems": verdict.problems,
            }
        )
    elif verdict.problems:
        print(*(f"FAILED: {printable(problem)}" for problem in verdict.problems), sep="\n")
    else:
        names = ", ".join(folder.resolve().name for folder in verdict.checkpoints)
        print(printable(f"OK: {verdict.path}. Steps whose checkpoints were read and found whole: {names}."))
    return int(bool(verdict.problems))
