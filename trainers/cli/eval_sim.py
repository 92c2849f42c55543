"""The half of `trainbook eval` that plays in a simulator."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import attrs

from registry.lookup import load_user_configs
from registry.schema.algorithms.interface import SIMULATOR_SECONDS
from robots import suites
from robots.errors import UserError, printable
from trainers.cli.output import print_table
from trainers.cli.parameters import Count, Limit, Positive, Suggested
from trainers.cli.policy_options import PolicyOptions

if TYPE_CHECKING:
    from trainers.inference.policy import Policy
    from trainers.inference.simulation.control import Control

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
        delay_steps: The steps that pass before each answer arrives.
        chunking: Meanwhile the robot waits, or goes on and switches, or has the chunk agree with what it has left.
        seed: Decides the scenes and the policy's noise, or a language model's samples.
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
    delay_steps: Count = 0
    chunking: Literal["wait", "switch", "real-time"] = "switch"
    seed: Count = 7
    simulator_seconds: Positive = int(SIMULATOR_SECONDS[0])


def evaluate(options: SimOptions, source: PolicyOptions, values: Mapping[str, Any]) -> dict[str, Any]:
    """Measure the policy's success in each task, write the results and videos into a folder, and return them."""
    load_user_configs()  # they may add simulators
    suite = suites.suite(options.sim or "")
    from robots.files import write_json
    from robots.sim import Rules
    from trainers.inference.simulation.benchmark import benchmark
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
        control = _control(options, suite, policy)
        folder.mkdir(parents=True, exist_ok=True)
        report = {"checkpoint": str(checkpoint.folder)} | benchmark(
            policy,
            setup,
            instructions,
            folder,
            trials=options.trials,
            videos=options.videos,
            seed=options.seed,
            control=control,
        )
    write_json(folder / _RESULTS, report)
    deciding = ("trials", "max_steps", "settle_steps", "settle_gripper", "seed", *attrs.fields_dict(type(control)))
    conditions, metric = {name: getattr(options, name) for name in deciding}, f"eval_success_rate/{suite.name}"
    conditions["guidance"] = str(policy.guidance) if options.chunking == "real-time" else None
    record = {"metric": metric, "value": report["success_rate"], "conditions": conditions, "report": report}
    source.store(checkpoint, config, "sim", record, {file.name: file for file in folder.glob("videos/*.mp4")})
    return report | {"folder": str(folder)}


def _control(options: SimOptions, suite: suites.Suite, policy: "Policy") -> "Control":
    from trainers.inference.simulation.control import Control
    from trainers.inference.simulation.evaluation import usual_actions_per_call

    spec, horizon = policy.spec, policy.config.model.action_horizon
    passed = 0 if options.chunking == "wait" else options.delay_steps
    usual = usual_actions_per_call(suite, spec) if options.ensemble is None else 1
    count = options.actions_per_call or max(passed, min(usual, horizon - passed))
    if not passed <= count <= horizon - passed:
        raise UserError(
            f"With chunks of {horizon} and a delay of {passed}, the actions would run out. The delay may be at most "
            f"half of the chunk, and --actions-per-call from the delay to the chunk less the delay."
        )
    if options.chunking == "real-time" and not spec.follows_guides:
        raise UserError(f"{policy.config.model.title} has no real-time chunking. Pass another --chunking.")
    if options.chunking == "real-time" and passed > (spec.max_delay or passed):
        raise UserError(f"The policy was trained for delays up to {spec.max_delay}. Pass a smaller --delay-steps.")
    return Control(
        actions_per_call=count, delay_steps=options.delay_steps, chunking=options.chunking, ensemble=options.ensemble
    )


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
    if report["seconds_to_success"] is not None:
        print(f"A success takes {report['seconds_to_success']:.3g} s on average.")
    if report["mean_jump"] is not None:
        print(f"From one chunk to the next, the action jumps by {report['mean_jump']:.3g} on average.")
    if report["simulator_restarts"]:
        print(
            f"Simulators were restarted {report['simulator_restarts']} time(s). {report['lost_episodes']} episode(s) "
            "were lost to that, and are not counted."
        )
    if report["unusable_answers"]:
        print(unusable_answers(report["unusable_answers"], report["episodes"]))
    print(printable(f"Results and videos: {report['folder']}"))
