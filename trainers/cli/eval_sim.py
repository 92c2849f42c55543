"""The half of `trainbook eval` that plays in a simulator."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from registry.schema.simulation import SIMULATOR_SECONDS
from robots.errors import UserError
from robots.suites import SUITES
from trainers.cli import policy_options
from trainers.cli.arguments import Parser, count, positive
from trainers.cli.output import print_json, print_table, printable

OPTIONS = ("trials", "videos", "out", "parallel", "max_steps", "actions_per_call", "seed", "simulator_seconds")
_RESULTS = "results.json"


def add_to(parser: Parser) -> None:
    add = parser.add_argument_group("playing in a simulator").add_argument
    add("--sim", choices=list(SUITES), metavar="SUITE", help=f"one of {', '.join(SUITES)}")
    add("--trials", type=positive, default=50, metavar="N", help="episodes of each task; default: 50")
    add("--videos", type=count, default=1, metavar="N", help="of each task; default: 1")
    add("--out", type=Path, metavar="FOLDER", help="a new one, for the results and videos; default: eval_<suite>")
    add("--parallel", type=positive, metavar="N", help="simulators; default: one for each core, as memory allows")
    add("--max-steps", type=positive, metavar="N", help="of an episode; default: the suite's usual limit")
    add("--actions-per-call", type=positive, metavar="N", help="default: 5 in LIBERO, and all for OpenVLA-OFT")
    add("--seed", type=count, default=7, help="default: 7")
    add("--simulator-seconds", type=positive, default=SIMULATOR_SECONDS[0], metavar="N", help="before it is restarted")


def evaluate(options: argparse.Namespace) -> int:
    from robots.files import write_json
    from robots.sim import Rules
    from trainers.inference.simulation.benchmark import benchmark
    from trainers.inference.simulation.evaluation import usual_actions_per_call
    from trainers.inference.simulation.setup import Setup, slots_for_this_machine
    from trainers.system import console

    suite, folder = SUITES[options.sim], (options.out or Path(f"eval_{options.sim}")).expanduser()
    if folder.is_file() or any((folder / name).exists() for name in (_RESULTS, "videos")):
        raise UserError(f"{folder} holds an earlier evaluation, or is a file. Pass --out with a new folder.")
    if options.trials > (most := suite.stored_states or 100_000):
        raise UserError(f"{suite.name} has {most} initial states for each task. Pass --trials {most}.")
    episodes = options.trials * suite.num_tasks
    slots = min(episodes, options.parallel or slots_for_this_machine(suite, episodes))
    setup = Setup(
        suite=suite,
        rules=Rules(max_steps=options.max_steps),
        slots=slots,
        processes=1,
        seconds=options.simulator_seconds,
    )
    with contextlib.redirect_stdout(sys.stderr), console.transcript(keep=False):
        setup.instructions(start=False)  # before a download
        checkpoint, config = policy_options.find(options)
        if (robot := config.data.robot) and robot != suite.robot:
            raise UserError(
                f"{suite.name} has the robot {suite.robot.name}, and the policy {robot.name}. Pass another --sim."
            )
        if (options.actions_per_call or 0) > (horizon := config.model.action_horizon):
            raise UserError(f"The policy predicts {horizon} actions. Pass --actions-per-call {horizon}.")
        instructions = setup.instructions(start=True)
        assert instructions is not None
        policy = policy_options.load(options, checkpoint, config)
        folder.mkdir(parents=True, exist_ok=True)
        report = {"checkpoint": str(checkpoint.folder)} | benchmark(
            policy,
            setup,
            instructions,
            folder,
            trials=options.trials,
            videos=options.videos,
            seed=options.seed,
            actions_per_call=options.actions_per_call or usual_actions_per_call(suite, config.model),
        )
    write_json(folder / _RESULTS, report)
    print_json(report) if options.format == "json" else _print(report, folder)
    return 0


def _print(report: dict[str, Any], folder: Path) -> None:
    def row(task: str, score: dict[str, Any], instruction: str) -> list[str]:
        rate, interval = "-", "-"
        if score["episodes"]:
            rate, interval = f"{score['success_rate']:.0%}", "{:.0%} to {:.0%}".format(*score["interval"])
        return [task, f"{score['successes']}/{score['episodes']}", rate, interval, instruction]

    rows = [row(str(task["task"]), task, task["instruction"]) for task in report["tasks"]]
    print_table(("task", "successes", "rate", "95% interval", "instruction"), [*rows, row("all", report, "")])
    if report["simulator_restarts"]:
        print(
            f"Simulators were restarted {report['simulator_restarts']} time(s). {report['lost_episodes']} episode(s) "
            "were lost to that, and are not counted."
        )
    print(printable(f"Results and videos: {folder}"))
