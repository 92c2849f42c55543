"""The command `trainbook verify`."""

import contextlib
import sys
from pathlib import Path

import attrs

from robots.errors import UserError, printable
from trainers.cli.output import print_json
from trainers.cli.parameters import Format, Limit


def main(path: Path, /, *, rerun: Limit = None, tolerance: float = 1e-4, format: Format = "text") -> int:
    """Check a checkpoint against its checksums, that a run is complete, or that it repeats.

    The exit status is 0 only if nothing is wrong.

    Args:
        path: The folder of a run or of one checkpoint, or CONFIG/EXP_NAME.
        rerun: In place of those checks, repeat the run's first steps with today's code and compare their metrics.
        tolerance: The relative difference that --rerun lets pass.
    """
    from trainers.checkpoint import names
    from trainers.runs.verification import verify

    path = Path(names.local(path)).expanduser()
    if rerun:
        return _rerun(path, rerun, tolerance, format)
    verdict = verify(path)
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
        steps = ", ".join(folder.resolve().name for folder in verdict.checkpoints)
        print(printable(f"OK: {verdict.path}. Steps whose checkpoints were read and found whole: {steps}."))
    return int(bool(verdict.problems))


def _rerun(path: Path, steps: int, tolerance: float, format: Format) -> int:
    from trainers.launch.rerun import rerun
    from trainers.runs.run import Run
    from trainers.system import console

    if not tolerance >= 0:
        raise UserError(f"--tolerance must be 0 or more, not {tolerance}.")
    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        result = rerun(Run(path.absolute()), steps, tolerance)
    if format == "json":
        print_json({"path": str(path), "ok": not result.difference, **attrs.asdict(result)})
        return int(bool(result.difference))
    if result.difference:
        print(*map(printable, f"FAILED: {result.difference}".splitlines()), sep="\n")
    else:
        print(printable(f"OK: {path}. The metrics repeat up to step {result.steps[-1]}."))
    if result.changed:
        print(printable(f"Changed since the run began: {'; '.join(result.changed)}."))
    elif result.steps and result.difference:
        print("Nothing that the run has recorded has changed. It records neither pictures nor a GPU's rounding.")
    return int(bool(result.difference))
