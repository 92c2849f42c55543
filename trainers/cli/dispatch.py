"""Runs the command that a command line names, and turns the way it ends into an exit status."""

import atexit
import functools
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from robots.errors import UserError, did_you_mean
from trainers.cli import commands
from trainers.errors import RunFailedError, Stopped


def main(args: Sequence[str] | None = None) -> int:
    """Run `trainbook` with `args`, or with the arguments of this process.

    Returns:
        0 when done, 2 when refused before any work, 1 when failed, and 128 + the signal's number when stopped.
    """
    if args is None:
        return _as_program(sys.argv[1:])
    name, *rest = args or ["--help"]
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # closed, as by `>&-`
            setattr(sys, stream, io.StringIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name with an accent is no reason to fail
    try:
        return _run(name, rest) or 0
    except UserError as error:
        return _end(f"Error: {error}", 2)
    except BrokenPipeError:  # as from `| head`
        return 128 + signal.SIGPIPE
    except (RunFailedError, OSError) as error:
        return _end(f"Error: {error}", 1)
    except Stopped as stop:
        return _end(str(stop), stop.exit_status)
    except KeyboardInterrupt:
        return _end("Interrupted.", 128 + signal.SIGINT)


def train_main() -> int:
    """Run `train`, which is short for `trainbook train`."""
    return _as_program(["train", *sys.argv[1:]])


def compute_norm_stats_main() -> int:
    """Run `compute-norm-stats`, which is short for `trainbook compute-norm-stats`."""
    return main(["compute-norm-stats", *sys.argv[1:]])


def _as_program(args: Sequence[str]) -> int:
    """Run `main` as all that this process does.

    `wandb agent` takes a status above 0 for a failure, and quits after a few. So a trial that a signal has stopped dies
    of that signal, for which a shell shows the same status.
    """
    status = 0

    @atexit.register  # before all others, so that it runs after them
    def die_of_signal() -> None:
        if status > 128 and os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"):
            signal.signal(status - 128, signal.SIG_DFL)
            signal.raise_signal(status - 128)

    status = main(args)
    return status


def _run(name: str, args: list[str]) -> int | None:
    if name in ("-h", "--help"):
        print("usage: trainbook COMMAND [--help]\n")
        print(*(f"  {name:20}{commands.summary(name)}" for name in commands.NAMES), sep="\n")
        return 0
    if name in ("prune", "clean"):
        raise UserError(f"{name!r} is not a command. `trainbook gc` removes old checkpoints.")
    if name not in commands.NAMES:
        raise UserError(f"{name!r} is not a command.{did_you_mean(name, commands.NAMES)} See `trainbook --help`.")
    if name == "completion" and args[:1] == ["--words"]:  # the shell's script asks, with a half-typed line
        from trainers.cli.completion import print_candidates

        print_candidates(args[1:])
        return 0
    from trainers.cli import arguments, openpi_serving

    _settle()
    command = commands.function(name)
    try:
        bound = arguments.parse(
            command, f"trainbook {name}", openpi_serving.translate(args) if name == "serve" else args
        )
        return command(*bound.args, **bound.kwargs)
    except UserError as error:
        raise UserError(*(arguments.with_own_flags(problem, command) for problem in error.problems)) from error
    except SystemExit as ending:
        if ending.code != 2:
            raise
        return 2  # tyro has printed the mistake


@functools.cache
def _settle() -> None:
    """Hide the imported modules from the garbage collector, which would spend a tenth of a quick command on them."""
    gc.freeze()


def _end(message: str, status: int) -> int:
    try:
        sys.stdout.flush()
        print(message, file=sys.stderr)
    except OSError:  # the terminal is gone; Python would fail on it again as it exits, with a status of its own
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status
