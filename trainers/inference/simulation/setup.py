"""Which simulators are wanted, and whether they work here."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from registry.schema import RobotConfig, RobotGRPO
from robots import sim
from robots.errors import UserError
from robots.sim import libero
from robots.suites import Suite, suite
from trainers.errors import RunFailedError
from trainers.inference.simulation.pool import brief, try_out
from trainers.system import host

_BUILT_IN_SLOTS, _LIBERO_SLOTS = 128, 8
_BUILT_IN_BYTES, _LIBERO_BYTES = 2**27, 2**31  # of a worker


@attrs.frozen(kw_only=True)
class Setup:
    """`slots` are those of the whole team. LIBERO's each have a process, and the built-in ones share `processes`."""

    suite: Suite
    rules: sim.Rules
    slots: int
    processes: int
    seconds: float

    @property
    def make(self) -> Callable[[], sim.Simulator]:
        return functools.partial(sim.make, self.suite.name, self.rules)

    @property
    def memory_bytes(self) -> int:
        return self.processes * _BUILT_IN_BYTES if self.suite.is_built_in else self.slots * _LIBERO_BYTES

    def instructions(self, *, start: bool) -> Sequence[str] | None:
        """The tasks' prompts, which for LIBERO are known only if it may `start`. Raises why it cannot be used."""
        if self.suite.is_built_in:
            return self.make().instructions
        if problems := list(libero.problems()):
            raise UserError(*problems)
        try:
            return try_out(self.make, self.seconds) if start else None
        except RunFailedError as error:
            raise UserError(
                f"{self.suite.name} does not work here. {brief(str(error))} Check that only one LIBERO package is "
                "installed, with mujoco 3.3 or older, that it has its assets, and that MUJOCO_GL suits this machine."
            ) from error


def usual_slots(suite: Suite, episodes: int) -> int:
    """The same on every machine, as a team must agree on them."""
    return min(episodes, _BUILT_IN_SLOTS if suite.is_built_in else _LIBERO_SLOTS)


def slots_for_this_machine(suite: Suite, episodes: int) -> int:
    """One LIBERO for each core, within half of the memory."""
    if suite.is_built_in:
        return usual_slots(suite, episodes)
    return max(1, min(episodes, len(os.sched_getaffinity(0)), host.available_memory() // (2 * _LIBERO_BYTES)))


def setup_of(config: RobotConfig) -> Setup | None:
    """That of a run, if it has a simulator."""
    algorithm = config.algorithm
    if algorithm.simulator is None:
        return None
    settling: dict[str, Any] = {}
    if isinstance(algorithm, RobotGRPO):
        settling = {"settle_steps": algorithm.settle_steps, "settle_gripper": algorithm.settle_gripper}
    return Setup(
        suite=(chosen := suite(algorithm.simulator)),
        rules=sim.Rules(max_steps=algorithm.max_episode_steps, **settling),
        slots=algorithm.parallel_episodes or usual_slots(chosen, algorithm.eval_episodes),
        processes=config.num_workers,
        seconds=algorithm.simulator_seconds,
    )
