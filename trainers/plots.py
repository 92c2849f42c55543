"""Plots of runs' metrics, and of a dataset's values."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from robots import Robot, UserError
from robots.norm_stats import NormStats
from trainers.run import Run


def check_name(file: Path) -> None:
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"Cannot write a plot to {file}. End its name in .png, .svg or .pdf.")


def plot_distributions(values: Mapping[str, np.ndarray], stats: NormStats, robot: Robot, file: Path) -> None:
    """A histogram for each joint of the state and the actions, with the range that is normalised to [-1, 1]."""
    from matplotlib.figure import Figure

    panels = [(key, index, joint) for key in values for index, joint in enumerate(getattr(robot, key))]
    rows = -(-len(panels) // 7)
    figure = Figure(figsize=(17, 1.9 * rows))
    figure.subplots_adjust(left=0.02, right=0.98, top=1 - 0.2 / rows, bottom=0.2 / rows, hspace=0.7)
    for number, (key, index, joint) in enumerate(panels, 1):
        axes, column = figure.add_subplot(rows, 7, number, yticks=[]), values[key][:, index]
        low, high = (np.asarray(bounds)[index] for bounds in (stats[key].q01, stats[key].q99))
        axes.axvspan(low, high, color="0.9")
        axes.stairs(*np.histogram(column, 60, (min(low, column.min()), max(high, column.max()))), fill=True)
        axes.set_title(f"{key}: {joint.name}", fontsize=9, parse_math=False)
        axes.tick_params(labelsize=7)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)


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
