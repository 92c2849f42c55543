"""Plots of a dataset's values."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from robots.norm_stats import NormStats
from robots.spec import Robot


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
