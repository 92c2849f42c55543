"""Plots of replayed episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainers.inference.serving.replay import Replay

_PLOTTED_EPISODES = 4


def plot_replays(replays: Sequence[Replay], errors: Sequence[Mapping[str, Any]], file: Path) -> None:
    """Plot each joint's recorded and predicted actions in the first episodes, and its errors in all."""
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
