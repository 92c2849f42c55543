"""The half of `trainbook eval` that plays in a simulator."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs

from registry.lookup import load_user_configs
from registry.schema.algorithms.interface import SIMULATOR_SECONDS
from robots import suites
from robots.errors import UserError, printable
from trainers.cli.output import print_table
from trainers.cli.parameters import Count, Limit, Positive, Suggested
from trainers.cli.policy_options import PolicyOptions

_RESULTS = "results.json"


@attrs.frozen
class SimOptions:
    """For playing in a simulator.

    Attributes:
        sim: The suite of tasks, such as reach or libero_spatial.
        trials: The number of episodes of each task.
        videos: The number of episodes of each task that are filmed.
        out: A new folder for the results and videos. Without it, that is eval_<suite>, with a number if need be.
        parallel: The number of simulators. Without it, there is one for each core, as memory allows.
        max_steps: The longest that an episode may be. Without it, the suite's usual limit holds.
        settle_steps: The idle steps in which LIBERO's objects come to rest. RLinf's evaluation has 15.
        settle_gripper: The gripper's command meanwhile. -1 opens it, and RLinf gives OpenVLA-OFT 0.
        actions_per_call: The actions of a chunk that are carried out. Without it, the simulator's usual number.
        ensemble: Ask at every step, and average the chunks. The i-th oldest weighs exp(-ENSEMBLE * i). ACT has 0.01.
        seed: Decides the scenes and the policy's noise.
        simulator_seconds: A simulator that takes longer for a reset or a chunk is restarted.
    """

    sim: Annotated[str, Suggested(lambda: suites.SUITES)] | None = None
    trials: Positive = 50
    videos: Count = 1
    out: Path | None = None
    parallel: Limit = None
    max_steps: Limit = None
    settle_steps: Count = 10
    settle_gripper: float = -1.0
    actions_per_call: Limit = None
    ensemble: float | None = None
    seed: Count = 7
    simulator_seconds: Positive = int(SIMULATOR_SECONDS[0])


def evaluate(options: SimOptions, source: PolicyOptions, values: Mapping[str, Any]) -> dict[str, Any]:
    """Measure the policy's success in each task, write the results and videos into a folder, and return them."""
    load_user_configs()  # they may add simulators
    suite = suites.suite(options.sim or "")
    from robots.files import write_json
    from robots.sim import Rules
    from trainers.inference.simulation.benchmark import benchmark
    from trainers.inference.simulation.evaluation import usual_actions_per_call
    from trainers.inference.simulation.setup import Setup, slots_for_this_machine
    from trainers.runs.evaluations import numbered
    from trainers.system import console

    folder = options.out.expanduser() if options.out else next(filter(_is_free, numbered(Path(f"eval_{options.sim}"))))
    if not _is_free(folder):
        raise UserError(f"{folder} holds an earlier evaluation, or is a file. Pass --out with a new folder.")
    if options.trials > (most := suite.stored_states or 100_000):
        raise UserError(f"{suite.name} has {most} initial states for each task. Pass --trials {most}.")
    if options.ensemble is not None and not abs(options.ensemble) <= 100:
        raise UserError(f"--ensemble must be from -100 to 100, not {options.ensemble}. ACT has 0.01.")
    episodes = options.trials * suite.num_tasks
    slots = min(episodes, options.parallel or slots_for_this_machine(suite, episodes))
    setup = Setup(
        suite=suite,
        rules=Rules(
            max_steps=options.max_steps, settle_steps=options.settle_steps, settle_gripper=options.settle_gripper
        ),
        slots=slots,
        processes=1,
        seconds=options.simulator_seconds,
    )
    with contextlib.redirect_stdout(sys.stderr), console.transcript():
        setup.instructions(start=False)  # before a download
        checkpoint, config = source.find(values)
        if (robot := config.data.robot) and robot != suite.robot:
            own = "another description of it" if robot.name == suite.robot.name else robot.name
            raise UserError(
                f"{suite.name} has the robot {suite.robot.name}, and the policy {own}. Pass another --sim, or train "
                f"with --data.robot {suite.robot.name}."
            )
        if (options.actions_per_call or 0) > (horizon := config.model.action_horizon):
            raise UserError(f"The policy predicts {horizon} actions. Pass --actions-per-call {horizon}.")
        instructions = setup.instructions(start=True)
        assert instructions is not None
        policy = source.load(checkpoint, config)
        usual = usual_actions_per_call(suite, policy.spec) if options.ensemble is None else 1
        folder.mkdir(parents=True, exist_ok=True)
        report = {"checkpoint": str(checkpoint.folder)} | benchmark(
            policy,
            setup,
            instructions,
            folder,
            trials=options.trials,
            videos=options.videos,
            seed=options.seed,
            actions_per_call=options.actions_per_call or usual,
            ensemble=options.ensemble,
        )
    write_json(folder / _RESULTS, report)
    deciding = ("trials", "max_steps", "settle_steps", "settle_gripper", "actions_per_call", "ensemble", "seed")
    conditions, metric = {name: getattr(options, name) for name in deciding}, f"eval_success_rate/{suite.name}"
    record = {"metric": metric, "value": report["success_rate"], "conditions": conditions, "report": report}
    source.store(checkpoint, config, "sim", record, {file.name: file for file in folder.glob("videos/*.mp4")})
    return report | {"folder": str(folder)}


def _is_free(folder: Path) -> bool:
    return not (folder.is_file() or any((folder / name).exists() for name in (_RESULTS, "videos")))


def show(report: dict[str, Any]) -> None:
    from trainers.inference.simulation.evaluation import unusable_answers

    def row(name: str, score: dict[str, Any], *more: str) -> list[str]:
        rate, interval = "-", "-"
        if score["episodes"]:
            rate, interval = f"{score['success_rate']:.0%}", "{:.0%} to {:.0%}".format(*score["interval"])
        return [name, f"{score['successes']}/{score['episodes']}", rate, interval, *more]

    rows = [row(str(task["task"]), task, task["instruction"]) for task in report["tasks"]]
    print_table(("task", "successes", "rate", "95% interval", "instruction"), [*rows, row("all", report, "")])
    if report["stages"]:
        print_table(("stage", "episodes", "rate", "95% interval"), [row(*own) for own in report["stages"].items()])
    if report["simulator_restarts"]:
        print(
            f"Simulators were restarted {report['simulator_restarts']} time(s). {report['lost_episodes']} episode(s) "
            "were lost to that, and are not counted."
        )
    if report["unusable_answers"]:
        print(unusable_answers(report["unusable_answers"], report["episodes"]))
    print(printable(f"Results and videos: {report['folder']}"))
