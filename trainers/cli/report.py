"""The command `trainbook report`."""

from pathlib import Path

from robots.errors import UserError, printable


def main(
    patterns: tuple[str, ...] = (),
    /,
    *,
    output: Path = Path("report.html"),
    title: str | None = None,
    metric: str | None = None,
    baseline: str | None = None,
    checkpoint_base_dir: Path = Path("checkpoints"),
) -> None:
    """Write a comparison with its curves, evaluations and lineage as one HTML file.

    Args:
        patterns: The runs, as for `trainbook compare`.
        output: The file to write. -o is short for this.
        title: The report's heading. The default is the patterns.
        metric: The metric whose last values are compared. The default is the run's validation.
        baseline: A part of the label of the group that the others are compared with. The default is the first.
        checkpoint_base_dir: The folder in which runs are looked for.
    """
    from trainers.studies import comparison, report

    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"Cannot write a report to {output}. End its name in .html.")
    found = comparison.compare(*patterns, metric=metric, baseline=baseline, checkpoint_base_dir=checkpoint_base_dir)
    report.write(found, output.expanduser().absolute(), title or " ".join(patterns) or "All runs")
    print(printable(f"Wrote {output}."))
