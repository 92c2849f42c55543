"""Plots of runs' metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from robots import UserError
from trainers.runs.run import Run


def check_name(file: Path) -> None:
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"Cannot write a plot to {file}. End its name in .png, .svg or .pdf.")


def plot_curves(runs: Mapping[str, Run], metrics: Sequence[str], file: Path) -> None:
    """A panel for each metric that some run has, and a line for each run, by its label. The suffix picks the format."""
    from matplotlib.figure import Figure

    check_name(file)
    rows = {label: run.metrics for label, run in runs.items()}
    present = [name for name in metrics if any(name in row for logged in rows.values() for row in logged)]
    if not present:
        raise UserError(f"None of these runs has logged {' or '.join(metrics)} yet.")
    figure = Figure(figsize=(4.5 * len(present), 3.6 + 0.22 * len(runs)), layout="constrained")

    for axes, name in zip(figure.subplots(1, len(present), squeeze=False)[0], present, strict=True):
        for logged in rows.values():
            points = [row for row in logged if name in row]
            axes.plot([row["step"] for row in points], [row[name] for row in points], marker="." * (len(points) < 50))
        axes.set_xlabel("step")
        axes.set_title(name, parse_math=False)
    for text in figure.legend(axes.lines, list(runs), loc="outside lower center", frameon=False).texts:
        text.set_parse_math(False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
