"""How an evaluation turns chunks into a robot's actions, with or without latency."""

from typing import Any, Literal

import attrs
import numpy as np

from robots import wire
from robots.ensemble import Ensemble
from robots.spec import Robot

Chunking = Literal["wait", "switch", "real-time"]


@attrs.frozen(kw_only=True)
class Control:
    """The settings of an evaluation's client.

    Attributes:
        actions_per_call: The actions from one request to the next.
        delay_steps: The steps that an answer takes. An episode's first answer comes before the robot moves.
        chunking: Meanwhile the robot waits, or goes on with the old chunk. Under "real-time" the policy is told so.
        ensemble: The decay with which chunks are averaged. None takes the newest.
    """

    actions_per_call: int
    delay_steps: int = 0
    chunking: Chunking = "switch"
    ensemble: float | None = None


class Driver:
    """The client of one episode.

    Attributes:
        jumps: For each new chunk, the distance from the last action before it to its first.
    """

    def __init__(self, control: Control, robot: Robot) -> None:
        self._control, self._plan, self.jumps = control, Ensemble(control.ensemble), list[float]()
        self._holds = np.array([joint.kind not in ("displacement", "velocity") for joint in robot.actions])
        self._last: np.ndarray | None = None

    def request(self, observation: dict[str, Any]) -> dict[str, Any]:
        if self._control.chunking != "real-time" or not self._plan:
            return observation
        return observation | {wire.REMAINING: self._plan.peek(len(self._plan)), wire.DELAY: self._control.delay_steps}

    def actions(self, chunk: np.ndarray) -> np.ndarray:
        """What the robot does from the request that this chunk answers until the next."""
        control, meanwhile, passed = self._control, [], 0
        if self._last is not None and control.chunking == "wait":
            meanwhile = [self._last * self._holds] * control.delay_steps
        elif self._last is not None:
            meanwhile = list(self._plan.take(passed := control.delay_steps))
        self._plan.add(chunk[passed:])
        if (before := meanwhile[-1] if meanwhile else self._last) is not None:
            self.jumps.append(float(np.linalg.norm(self._plan.peek(1)[0] - before)))
        actions = np.array([*meanwhile, *self._plan.take(control.actions_per_call - passed)])
        self._last = actions[-1]
        return actions
