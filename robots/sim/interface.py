"""What a simulator offers."""

from typing import Any, Literal, Protocol

import numpy as np

from robots.spec import Robot

Outcome = Literal["success", "failure"]


class Simulator(Protocol):
    robot: Robot
    num_tasks: int

    def reset(self, task: int, rng: np.random.Generator) -> None:
        """Start an episode of a task. The scene depends on `rng` alone."""

    def observe(self) -> dict[str, Any]:
        """The request that the robot would send now, with its `prompt`."""

    def step(self, action: np.ndarray) -> Outcome | None:
        """Carry out one action. Returns how the episode ended, if it did."""

    def render(self) -> np.ndarray:
        """A picture for people: uint8 [height, width, 3]."""

    def expert_action(self) -> np.ndarray:
        """What a scripted expert would do now."""
