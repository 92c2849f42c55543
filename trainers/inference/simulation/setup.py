"""Which simulators are wanted, and whether they work on this machine."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from registry import lookup
from registry.user_code import blaming
from robots import suites
from robots.errors import UserError
from robots.sim import Rules, Simulator
from robots.suites import Suite
from trainers.core.pointers import class_of
from trainers.errors import RunFailedError
from trainers.inference.simulation.pool import brief, try_out
from trainers.system import host
from trainers.system.workers import call_apart

log = logging.getLogger(__name__)

_LIGHT_SLOTS, _HEAVY_SLOTS = 128, 8


@attrs.frozen(kw_only=True)
class Setup:
    """The simulators of an evaluation or a run.

    Attributes:
        slots: The number of simulators in the whole team.
        processes: How many processes light simulators share. A heavy one has its own.
        seconds: A simulator that takes longer for a reset or a chunk is restarted.
    """

    suite: Suite
    rules: Rules
    slots: int
    processes: int
    seconds: float

    @property
    def kind(self) -> type[Simulator]:
        return class_of(self.suite.simulator, Simulator)

    @property
    def make(self) -> Callable[[], Simulator]:
        return functools.partial(self.kind, self.suite, self.rules)

    @property
    def memory_bytes(self) -> int:
        return (self.slots if self.suite.heavy else self.processes) * self.suite.memory_bytes

    def instructions(self, *, start: bool) -> Sequence[str] | None:
        """The tasks' prompts, or None for a heavy simulator that may not `start`.

        Raises `UserError` if the simulator cannot be used.
        """
        kind, name = self.kind, self.suite.name
        if problems := list(kind.problems()):
            raise UserError(*problems)
        for doubt in kind.doubts():
            log.warning("%s", doubt)
        if not self.suite.heavy:
            with blaming(f"The simulator {name}"):
                return try_out(self.make)
        try:  # apart, as a broken installation may hang
            return (
                call_apart(functools.partial(try_out, self.make), role="Simulator", seconds=self.seconds)
                if start
                else None
            )
        except (RunFailedError, TimeoutError) as error:
            cause = brief(str(error) or f"The simulator did not start within {self.seconds:g} s.")
            raise UserError(f"{name} does not work here. {cause} {kind.advice}".rstrip()) from error


def suite_named(name: str) -> Suite:
    """A built-in simulator, or one that the user's config files register."""
    if name not in suites.SUITES:
        lookup.load_user_configs()
    return suites.suite(name)


def usual_slots(suite: Suite, episodes: int) -> int:
    """The default number of simulators. It is the same on every machine, as a team must agree on it."""
    return min(episodes, _HEAVY_SLOTS if suite.heavy else _LIGHT_SLOTS)


def slots_for_this_machine(suite: Suite, episodes: int) -> int:
    """The number of simulators that suits this machine: a heavy one for each core, within half of the memory."""
    if not suite.heavy:
        return usual_slots(suite, episodes)
    return min(episodes, host.room_for_processes(suite.memory_bytes))


def setup_of(config: Any, **rules: Any) -> Setup:
    """The setup of a run whose algorithm names a `simulator`. `rules` are fields of `Rules` besides `max_steps`."""
    settings, suite = config.algorithm, suite_named(config.algorithm.simulator)
    return Setup(
        suite=suite,
        rules=Rules(max_steps=settings.max_episode_steps, **rules),
        slots=settings.parallel_episodes or usual_slots(suite, settings.eval_episodes),
        processes=config.num_workers,
        seconds=settings.simulator_seconds,
    )
