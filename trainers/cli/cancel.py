"""The command `trainbook cancel`."""

from pathlib import Path

from robots.errors import UserError, printable


def main(patterns: tuple[str, ...], /, *, checkpoint_base_dir: Path = Path("checkpoints")) -> None:
    """Stop runs after a save, and take their jobs out of Slurm's queue.

    Args:
        patterns: The runs, as for `trainbook runs`.
        checkpoint_base_dir: The folder in which runs are looked for.
    """
    from trainers.studies import jobs, listing

    if not patterns:
        raise UserError("Name the runs to stop, as `trainbook runs` lists them.")
    found, stopped = listing.runs(*patterns, checkpoint_base_dir=checkpoint_base_dir).summaries, False
    for own in sorted(found, key=lambda own: own.state != "waiting"):  # or else those would start in the others' place
        if jobs.cancel(own.run):
            saved = f"It is saved at step {own.run.steps[-1]}." if own.run.steps else "It has no checkpoint."
            print(printable(f"Stopped {own.name}. {saved}"))
            stopped = True
    if not stopped:
        raise UserError("None of these runs is running or waiting.")
