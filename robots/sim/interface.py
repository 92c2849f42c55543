"""The interface that a simulator implements."""

import abc
import importlib.metadata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

from robots.errors import UserError
from robots.suites import Suite

Outcome = Literal["success", "failure"]


@attrs.frozen(kw_only=True)
class Rules:
    """How an episode begins and ends. The defaults are those of openpi's evaluation.

    Attributes:
        max_steps: Time runs out after so many actions. None is the task's usual limit.
        settle_steps: Idle steps in which LIBERO's objects come to rest. They are not counted.
        settle_gripper: The gripper's command meanwhile.
    """

    max_steps: int | None = None
    settle_steps: int = 10
    settle_gripper: float = -1.0


class Transition(NamedTuple):
    """The result of one action in a simulator.

    Attributes:
        reward: The reward for this action. An episode's return is the sum of these.
        outcome: Whether the task has been done or has failed for good, or None while it is open.
        timed_out: Whether the task's usual time limit is reached. Without an outcome, that counts as a failure.
        stage: How many of the suite's `stages` the scene shows now. An episode counts its highest.
    """

    reward: float = 0.0
    outcome: Outcome | None = None
    timed_out: bool = False
    stage: int = 0

    @property
    def ending(self) -> Outcome | None:
        """How the episode counts, or None if it goes on."""
        return self.outcome or ("failure" if self.timed_out else None)


class Simulator(abc.ABC):
    """The base class of a simulator: one world with its tasks.

    The same start and actions must give the same episode, as a crashed one is replayed.

    Attributes:
        instructions: The prompt of each of the suite's tasks.
        advice: What to check if a heavy simulator does not start.
        packages: The Python packages whose versions decide its episodes. An evaluation records them.
        expert_steps: The expert is recorded for at least so many steps, also past its success.
        expert_is_flawed: Whether `builtin:NAME` keeps the expert's failures too, to teach a policy its flaw.
    """

    instructions: Sequence[str]
    advice = ""
    packages: tuple[str, ...] = ()
    expert_steps = 0
    expert_is_flawed = False

    def __init__(self, suite: Suite, rules: Rules) -> None:
        self.suite, self.rules = suite, rules

    @classmethod
    def problems(cls) -> Iterator[str]:
        """What this machine lacks for the simulator, each with its fix. It must be quick, and start nothing."""
        return iter(())

    @classmethod
    def doubts(cls) -> Iterator[str]:
        """Why episodes on this machine may differ from the published ones. Each is shown as a warning."""
        return iter(())

    @classmethod
    def downloads(cls) -> Path | None:
        """The folder into which the simulator downloads what it needs, for `trainbook fetch` to name."""
        return None

    @classmethod
    def versions(cls) -> dict[str, str]:
        """The version of each of `packages` that is installed."""
        return {name: own.version for name in cls.packages for own in importlib.metadata.distributions(name=name)}

    @abc.abstractmethod
    def reset(self, task: int, rng: np.random.Generator, state: int = 0) -> None:
        """Start an episode of `task`, drawing from `rng`.

        `state` picks a stored initial state, if the suite has any.
        """

    @abc.abstractmethod
    def observe(self) -> dict[str, Any]:
        """The request that the robot would send now, with its `prompt`."""

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> Transition:
        """Carry out one action. Every episode must end: at the task's own limit, unless `rules.max_steps` is set."""

    @abc.abstractmethod
    def render(self) -> np.ndarray:
        """A picture of the scene for videos, as uint8 [height, width, 3]."""

    def expert_action(self) -> np.ndarray:
        """The action of a scripted expert.

        If a simulator has this, `trainbook record` and `--data.repo-id builtin:NAME` record a dataset from it.
        """
        raise UserError(f"{self.suite.name} has no scripted expert.")
