"""The simulators that trainbook knows by name, and what is known of each without starting it."""

import attrs

from robots.catalog import ALOHA, LIBERO, POINTER
from robots.errors import UserError
from robots.named import LIST_THE_FILE, Named
from robots.spec import Robot


@attrs.frozen(kw_only=True)
class Suite:
    """The description of a simulator and its tasks, which is known without starting it.

    Attributes:
        name: What `--algorithm.simulator` and `eval --sim` call it.
        simulator: The class that fills `robots.sim.Simulator`, or a pointer to it such as "worlds:Desk". It is built
            as `simulator(suite, rules)`.
        robot: The robot whose requests the simulator sends, and whose actions it takes.
        num_tasks: The number of the simulator's instructions.
        stored_states: Initial states of each task. Without any, each scene is drawn from its seed.
        actions_per_call: How many actions of a chunk an evaluation carries out.
        frames_per_second: The frame rate of the simulator's videos.
        heavy: Whether each simulator needs a process of its own, and is slow to start. Light ones share processes.
        memory_bytes: The host memory of one such process.
        stand_in: The light simulator of the same robot that takes its place under `--tiny`.
        stages: The steps on the way to success, by name. Evaluations report how many episodes reach each.
    """

    name: str
    simulator: str | type
    robot: Robot
    num_tasks: int = 1
    stored_states: int = 0
    actions_per_call: int = 1
    frames_per_second: float = attrs.Factory(lambda self: self.robot.control_hz, takes_self=True)
    heavy: bool = False
    memory_bytes: int = 2**27
    stand_in: str | None = None
    stages: tuple[str, ...] = ()


def _reach(name: str, simulator: str, robot: Robot) -> Suite:
    pointer = f"robots.sim.reach:{simulator}"
    return Suite(name=name, simulator=pointer, robot=robot, num_tasks=3, actions_per_call=2, frames_per_second=4)


def _libero(name: str, num_tasks: int) -> Suite:
    return Suite(
        name=f"libero_{name}",
        simulator="robots.sim.libero:Libero",
        robot=LIBERO,
        num_tasks=num_tasks,
        stored_states=50,
        actions_per_call=5,
        frames_per_second=20,
        heavy=True,
        memory_bytes=2**31,
        stand_in="reach_as_libero",
    )


def _aloha(name: str, simulator: str, *stages: str) -> Suite:
    return Suite(
        name=f"aloha_{name}",
        simulator=f"robots.sim.aloha:{simulator}",
        robot=ALOHA,
        actions_per_call=10,
        heavy=True,
        memory_bytes=2**30,
        stand_in="reach_as_aloha",
        stages=stages,
    )


_BUILT_IN = (
    _reach("reach", "Reach", POINTER),
    _reach("clumsy_reach", "ClumsyReach", POINTER),
    _reach("reach_as_libero", "ReachAsLibero", LIBERO),
    _reach("reach_as_aloha", "ReachAsAloha", ALOHA),
    _aloha("transfer_cube", "TransferCube", "touched", "lifted", "transferred"),
    _aloha("insertion", "Insertion", "grasped", "contact", "inserted"),
    *(_libero(name, 10) for name in ("spatial", "object", "goal", "10")),
    _libero("90", 90),
    _libero("130", 130),
)
SUITES = Named("simulator", {suite.name: suite for suite in _BUILT_IN})


def register(suite: Suite) -> Suite:
    """Add a simulator, so that `--algorithm.simulator` and `eval --sim` can name it, and return it."""
    if not isinstance(suite, Suite):
        raise UserError(f"register takes a robots.suites.Suite, not {suite!r}.")
    return SUITES.add(suite.name, suite, suite.simulator)


def suite(name: str) -> Suite:
    """The suite of the simulator called `name`."""
    return SUITES.find(name, f"Known: {', '.join(SUITES)}. Is it your own? {LIST_THE_FILE}")
