from collections.abc import Sequence
from pathlib import Path

from trainers.cli.arguments import Parser
from trainers.cli.output import print_json, printable


def parser() -> Parser:
    parser = Parser("verify", formats=["json"], epilog="The exit status is 0 only if nothing is wrong.")
    parser.add_argument("path", type=Path, metavar="PATH", help="the folder of a run or of one checkpoint")
    return parser


def main(args: Sequence[str]) -> int:
    options = parser().parse_args(args)
    from trainers.runs.verification import verify

    verdict = verify(options.path.expanduser())
    if options.format == "json":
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
