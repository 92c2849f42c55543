"""The command `trainbook tag`."""

from pathlib import Path

from robots.errors import UserError, printable


def main(
    run: str,
    tags: tuple[str, ...] = (),
    /,
    *,
    remove: bool = False,
    notes: str | None = None,
    checkpoint_base_dir: Path = Path("checkpoints"),
) -> None:
    """Tag runs or one checkpoint, which keeps them from `gc`.

    Args:
        run: Runs as for `trainbook runs`, or a checkpoint such as RUN/20 or RUN/best.
        tags: The tags to add. Without any, the present ones are shown.
        remove: Remove those tags instead.
        notes: Replace the run's notes.
        checkpoint_base_dir: The folder in which runs are looked for.
    """
    from trainers.checkpoint import names
    from trainers.runs import labels
    from trainers.studies import listing

    if not all(tag.strip() for tag in tags):
        raise UserError("A tag cannot be empty.")
    path = Path(names.local(run, str(checkpoint_base_dir)))
    step = path.name if path.name.isdecimal() and names.is_checkpoint(path) else None
    for own in listing.runs(path.parent if step else run, checkpoint_base_dir=checkpoint_base_dir).summaries:
        if tags or notes is not None:
            labels.change(own.run.path, step, tags, is_set=not remove, notes=notes)
        now = own.labels["step_tags"].get(step, []) if step else own.tags
        print(printable(f"{own.name}{f'/{step}' * bool(step)}: {', '.join(now) or 'no tags'}"))
