"""What is known of each simulator without starting it."""

from typing import Literal

import attrs

from robots.catalog import LIBERO, POINTER
from robots.errors import UserError, did_you_mean
from robots.spec import Robot

SimulatorName = Literal[
    "reach",
    "clumsy_reach",
    "reach_as_libero",
    "libero_spatial",
    "libero_object",
    "libero_goal",
    "libero_10",
    "libero_90",
    "libero_130",
]
STAND_IN: SimulatorName = "reach_as_libero"


@attrs.frozen(kw_only=True)
class Suite:
    """A simulator with its tasks.

    Attributes:
        stored_states: Initial states of each task. Without any, each scene is drawn from its seed.
        actions_per_call: So many of a chunk are carried out in an evaluation.
        parts: The LIBERO suites that it joins. None of the built-in ones has any.
    """

    name: str
    robot: Robot
    num_tasks: int
    stored_states: int = 0
    actions_per_call: int
    frames_per_second: float
    parts: tuple[str, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return not self.parts


def _reach(name: str, robot: Robot) -> Suite:
    return Suite(name=name, robot=robot, num_tasks=3, actions_per_call=2, frames_per_second=4)


def _libero(name: str, num_tasks: int, *parts: str) -> Suite:
    return Suite(
        name=name,
        robot=LIBERO,
        num_tasks=num_tasks,
        stored_states=50,
        actions_per_call=5,
        frames_per_second=20,
        parts=parts or (name,),
    )


SUITES = {
    suite.name: suite
    for suite in (
        _reach("reach", POINTER),
        _reach("clumsy_reach", POINTER),
        _reach(STAND_IN, LIBERO),
        *(_libero(f"libero_{name}", 10) for name in ("spatial", "object", "goal", "10")),
        _libero("libero_90", 90),
        _libero("libero_130", 130, "libero_spatial", "libero_object", "libero_goal", "libero_90", "libero_10"),
    )
}


def suite(name: str) -> Suite:
    if name not in SUITES:
        raise UserError(f"No simulator is named {name!r}.{did_you_mean(name, SUITES)} Known: {', '.join(SUITES)}.")
    return SUITES[name]
