"""What a simulator offers."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import attrs
import numpy as np

from robots.spec import Robot

Outcome = Literal["success", "failure"]


@attrs.frozen(kw_only=True)
class Rules:
    """How an episode begins and ends. The defaults are those of openpi's evaluation.

    Attributes:
        max_steps: None is the task's usual limit.
        settle_steps: Idle steps in which LIBERO's objects come to rest. They are not counted.
        settle_gripper: The gripper's command meanwhile.
    """

    max_steps: int | None = None
    settle_steps: int = 10
    settle_gripper: float = -1.0


class Simulator(Protocol):
    """The same start and the same actions must give the same episode: one that crashes is played again."""

    robot: Robot
    num_tasks: int

    @property
    def instructions(self) -> Sequence[str]:
        """The prompt of each task."""

    def reset(self, task: int, rng: np.random.Generator, state: int = 0) -> None:
        """Start an episode of a task, from `rng` and from one of the stored initial states if there are any."""

    def observe(self) -> dict[str, Any]:
        """The request that the robot would send now, with its `prompt`."""

    def step(self, action: np.ndarray) -> Outcome | None:
        """Carry out one action. Returns how the episode ended, if it did."""

    def render(self) -> np.ndarray:
        """A picture for people: uint8 [height, width, 3]."""


class Demonstrator(Simulator, Protocol):
    def expert_action(self) -> np.ndarray:
        """What a scripted expert would do now."""
