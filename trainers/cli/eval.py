import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from registry.overrides import flag
from robots.errors import UserError
from trainers.cli import eval_sim, policy_options
from trainers.cli.arguments import Parser, positive
from trainers.cli.output import metric_text, print_json, print_table, printable

_COLUMNS = ("joint", "unit", "mean_absolute_error", "rms_error", "largest_error", "bias", "spread")


def parser() -> Parser:
    parser = Parser("eval", formats=["json"], epilog=policy_options.EPILOG)
    policy_options.add_to(parser)
    replaying = parser.add_argument_group("replaying a dataset").add_argument
    replaying("--data", metavar="DATASET", help="a recording of the robot; default: the run's own")
    replaying("--episodes", type=int, nargs="+", default=(), metavar="N", help="default: the held-out ones")
    replaying("--max-episodes", type=positive, default=20, metavar="N", help="default: 20, spread evenly")
    replaying("--plot", type=Path, default=Path("eval.png"), metavar="FILE", help="default: eval.png")
    eval_sim.add_to(parser)
    return parser


def main(args: Sequence[str]) -> int:
    options, usual = policy_options.parse(parser(), args), parser().parse_args(["CKPT"])
    others = ("data", "episodes", "max_episodes", "plot") if options.sim else eval_sim.OPTIONS
    if given := [flag(name) for name in others if getattr(options, name) != getattr(usual, name)]:
        kind = "replaying a dataset. Leave out those, or --sim" if options.sim else "a simulator. Pass --sim SUITE too"
        raise UserError(f"{', '.join(given)}: only for {kind}.")
    return eval_sim.evaluate(options) if options.sim else _replay(options)


def _replay(options: argparse.Namespace) -> int:
    from trainers.inference.serving import replay
    from trainers.runs import plots
    from trainers.system import console

    plots.check_name(plot := options.plot.expanduser())
    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        checkpoint, config = policy_options.find(options)
        episodes = replay.choose_episodes(checkpoint, config, options.data, options.episodes, options.max_episodes)
        policy = policy_options.load(options, checkpoint, config)
        replays = replay.replay(policy, episodes)
    report: dict[str, Any] = {
        "checkpoint": str(checkpoint.folder),
        "dataset": str(episodes.dataset.metadata.root),
        "episodes": [episode.episode for episode in replays],
        "trained_on": episodes.trained_on,
        "chunks": sum(episode.chunks for episode in replays),
        "failed_chunks": sum(episode.failed_chunks for episode in replays),
        "joints": replay.joint_errors(policy, replays),
        "plot": str(plot),
    }
    print_json(report) if options.format == "json" else _print(report)
    plots.plot_replays(replays, report["joints"], plot)
    return int(report["failed_chunks"] == report["chunks"])


def _print(report: dict[str, Any]) -> None:
    seen = {
        False: "The run held them out.",
        True: "The run trained on some or all of them, so these errors flatter it.",
        None: "The checkpoint does not record having trained on this dataset.",
    }[report["trained_on"]]
    print(printable(f"Episodes {', '.join(map(str, report['episodes']))} of {report['dataset']}. {seen}"))
    print_table(_COLUMNS, ([metric_text(joint[name]) for name in _COLUMNS] for joint in report["joints"]))
    if report["failed_chunks"]:
        print(f"{report['failed_chunks']} of {report['chunks']} chunks could not be decoded, and are left out.")
    print(printable(f"Plot: {report['plot']}"))
