"""Plots of runs' metrics, of a dataset's values, and of replayed episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from robots import Robot, UserError
from robots.norm_stats import NormStats
from trainers.runs.run import Run

if TYPE_CHECKING:
    from trainers.inference.serving.replay import Replay

_PLOTTED_EPISODES = 4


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


def plot_replays(replays: Sequence["Replay"], errors: Sequence[Mapping[str, Any]], file: Path) -> None:
    """For each joint, the recorded and the predicted actions of the first episodes, and the errors of all."""
    from matplotlib.figure import Figure

    shown = replays[:_PLOTTED_EPISODES]
    recorded, predicted = (np.concatenate([getattr(one, key) for one in shown]) for key in ("recorded", "predicted"))
    misses = np.concatenate([episode.predicted - episode.recorded for episode in replays])
    height = 0.9 + 1.3 * len(errors)
    figure = Figure(figsize=(14, height))
    figure.subplots_adjust(0.06, 0.5 / height, 0.98, 1 - 0.55 / height, wspace=0.04, hspace=0.6)
    rows = figure.subplots(len(errors), 2, squeeze=False, width_ratios=(4, 1))
    for index, ((course, histogram), joint) in enumerate(zip(rows, errors, strict=True)):
        course.plot(recorded[:, index], color="0.3", label="recorded")
        course.plot(predicted[:, index], color="tab:orange", linewidth=1, label="predicted")
        for end in np.cumsum([len(episode.recorded) for episode in shown[:-1]]):
            course.axvline(end, color="0.85")
        course.set_title(f"{joint['joint']} ({joint['unit']})", loc="left", fontsize=9, parse_math=False)
        if joint["rms_error"] is not None:
            miss = misses[:, index]
            histogram.stairs(*np.histogram(miss[np.isfinite(miss)], 40), fill=True, color="tab:orange")
            histogram.set_title(f"error: rms {joint['rms_error']:.3g}, spread {joint['spread']:.3g}", fontsize=9)
        histogram.set_yticks([])
        for axes in (course, histogram):
            axes.tick_params(labelsize=7)
    rows[-1][0].set_xlabel(f"frame, through episodes {', '.join(str(episode.episode) for episode in shown)}")
    figure.legend(handles=rows[0][0].lines[:2], loc="upper center", ncols=2, frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)
