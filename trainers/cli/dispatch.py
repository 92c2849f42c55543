"""From a command's name to its module, and from what that raises to an exit status."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from robots.errors import UserError, did_you_mean
from trainers.errors import RunFailedError, Stopped

COMMANDS = {
    "train": "Train an entry.",
    "compute-norm-stats": "Compute the normalisation statistics of an entry's dataset.",
    "fetch": "Download all that an entry needs, for use without a network.",
    "list": "List the entries.",
    "show": "Show an entry's values, and the sizes that follow from them.",
    "new": "Print a variant of an entry as Python.",
    "snapshot": "Write each entry's values to a text file, to be committed and reviewed.",
    "diff": "Compare two configs, or all entries with a git revision.",
    "sweep": "Run the grid or random search of a wandb sweep file on this machine.",
    "runs": "List runs, or compare the given ones.",
    "verify": "Check a checkpoint against its checksums, or that a run is complete.",
    "convert": "Write a checkpoint in the layout of openpi, RLinf, transformers or trainbook.",
    "serve": "Answer robots that run openpi-client with a checkpoint's actions.",
    "eval": "Report a policy's error in each joint on recorded episodes, or its success in a simulator.",
    "completion": "Print a completion script for bash or zsh.",
}


def main(args: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 2 when refused before any work, 1 when failed, and 128 + the signal when stopped."""
    name, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name with an accent is no reason to fail
    try:
        if name in ("-h", "--help"):
            print(
                "usage: trainbook COMMAND [--help]\n",
                *(f"  {name:20}{text}" for name, text in COMMANDS.items()),
                sep="\n",
            )
            return 0
        if name not in COMMANDS:
            raise UserError(f"{name!r} is not a command.{did_you_mean(name, COMMANDS)} See `trainbook --help`.")
        return importlib.import_module(f"trainers.cli.{name.replace('-', '_')}").main(rest) or 0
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
    return main(["train", *sys.argv[1:]])


def compute_norm_stats_main() -> int:
    return main(["compute-norm-stats", *sys.argv[1:]])


def _end(message: str, status: int) -> int:
    try:
        sys.stdout.flush()
        print(message, file=sys.stderr)
    except OSError:  # the terminal is gone; Python would fail on it again as it exits, with a status of its own
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status
