"""The half of `trainbook eval` that replays recorded episodes."""

import contextlib
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from robots.errors import printable
from trainers.cli.output import metric_text, print_table
from trainers.cli.parameters import Positive
from trainers.cli.policy_options import PolicyOptions

log = logging.getLogger(__name__)

_COLUMNS = ("joint", "unit", "mean_absolute_error", "rms_error", "largest_error", "bias", "spread")


@attrs.frozen
class ReplayOptions:
    """For replaying a dataset, which is done unless --sim is given.

    Attributes:
        data: A recording of the robot. Without it, the run's own is replayed.
        episodes: The numbers of the episodes to replay. Without any, the held-out ones are.
        max_episodes: Replay at most this many, spread evenly.
        plot: The file in which predicted and recorded actions are drawn.
    """

    data: str | None = None
    episodes: tuple[int, ...] = ()
    max_episodes: Positive = 20
    plot: Path = Path("eval.png")


def evaluate(options: ReplayOptions, source: PolicyOptions, values: Mapping[str, Any]) -> dict[str, Any]:
    """Measure and plot the policy's error in each joint, keep that with its run, and return it."""
    from trainers.inference.plots import plot_replays
    from trainers.inference.serving import replay
    from trainers.runs import plots
    from trainers.system import console

    plots.check_name(plot := options.plot.expanduser())
    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        checkpoint, config = source.find(values)
        episodes = replay.choose_episodes(checkpoint, config, options.data, options.episodes, options.max_episodes)
        policy = source.load(checkpoint, config)
        replays = replay.replay(policy, episodes)
        if plot.exists():
            log.warning("%s exists, and is overwritten. --plot chooses another file.", plot)
    joints = replay.joint_errors(policy, replays)
    report: dict[str, Any] = {
        "checkpoint": str(checkpoint.folder),
        "dataset": str(episodes.dataset.root),
        "episodes": [episode.episode for episode in replays],
        "trained_on": episodes.trained_on,
        "chunks": sum(episode.chunks for episode in replays),
        "failed_chunks": sum(episode.failed_chunks for episode in replays),
        "joints": joints,
        "action_error": replay.overall_error(episodes, joints),
        "plot": str(plot),
    }
    plot_replays(replays, report["joints"], plot)
    conditions = {"dataset": report["dataset"], "episodes": report["episodes"], "horizon": config.model.action_horizon}
    record = {
        "metric": "eval_action_error",
        "value": report["action_error"],
        "conditions": conditions,
        "report": report,
    }
    source.store(checkpoint, config, "replay", record, {f"plot{plot.suffix}": plot})
    return report


def show(report: dict[str, Any]) -> None:
    seen = {
        False: "The run held them out.",
        True: "The run trained on some or all of them, so these errors flatter it.",
        None: "The checkpoint does not record having trained on this dataset.",
    }[report["trained_on"]]
    print(printable(f"Episodes {', '.join(map(str, report['episodes']))} of {report['dataset']}. {seen}"))
    print_table(_COLUMNS, ([metric_text(joint[name]) for name in _COLUMNS] for joint in report["joints"]))
    print(f"Action error, as the mean of rms_error over spread: {metric_text(report['action_error'])}")
    if report["failed_chunks"]:
        print(f"{report['failed_chunks']} of {report['chunks']} chunks could not be decoded, and are left out.")
    print(printable(f"Plot: {report['plot']}"))
