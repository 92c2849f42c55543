"""The command `trainbook compare`."""

import sys
from pathlib import Path
from typing import Literal

from registry import tables
from robots.errors import printable
from trainers.cli.output import print_json, print_table


def main(
    patterns: tuple[str, ...] = (),
    /,
    *,
    metric: str | None = None,
    baseline: str | None = None,
    plot: Path | None = None,
    checkpoint_base_dir: Path = Path("checkpoints"),
    format: Literal["text", "markdown", "csv", "json"] = "text",
) -> None:
    """Group runs that differ only in their seed, and say which differences are more than noise.

    Args:
        patterns: The runs, as for `trainbook runs`, or a sweep's name.
        metric: The metric whose last values are compared. The default is the run's validation.
        baseline: A part of the label of the group that the others are compared with. The default is the first.
        plot: Draw the groups' curves with their bands into this .png, .svg or .pdf file.
        checkpoint_base_dir: The folder in which runs are looked for.
        format: Print the result for people, for a document, for a spreadsheet or for programs.
    """
    from trainers.studies.comparison import compare

    found = compare(*patterns, metric=metric, baseline=baseline, checkpoint_base_dir=checkpoint_base_dir)
    if plot:
        from trainers.studies.plots import plot_bands

        plot_bands(found, plot.expanduser())
    warnings = [f"Warning: {text}" for text in found.warnings]
    if format == "json":
        print_json(found.as_json())
    elif format == "markdown":
        print(tables.as_markdown(*found.table()), *map(tables.in_markdown, (*found.verdicts(), *warnings)), sep="\n\n")
    elif format == "csv":
        keys = ("mean", "low", "high", "paired")
        pairs = zip(found.groups, [{}, *found.differences], strict=True)
        header = [*found.groups[0], "difference", "difference_low", "difference_high", "paired"]
        print(tables.as_csv(header, ([*group.values(), *map(own.get, keys)] for group, own in pairs)), end="")
        sys.stderr.writelines(f"{printable(text)}\n" for text in warnings)
    else:
        print_table(*found.table())
        print("", *map(printable, (*found.verdicts(), *warnings)), sep="\n")
