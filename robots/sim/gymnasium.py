"""Any Gymnasium environment as a simulator."""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from robots.errors import UserError
from robots.sim.interface import Rules, Simulator, Transition
from robots.suites import Suite


class GymnasiumSimulator(Simulator):
    """The base of a simulator that is a Gymnasium environment. A subclass sets `instructions` and the attributes below.

    Where keys are not enough, it overrides `request`, `command` or `has_succeeded`.

    Attributes:
        environment: What `gymnasium.make` takes. With "module:id" that imports the module first.
        options: Its further arguments.
        observations: For each key of the robot's request, that of the observation. Nested ones are joined by "/", and
            "" is the whole observation.
        success: The key of a step's `info` that is true once the task is done.
    """

    environment: ClassVar[str]
    options: ClassVar[Mapping[str, Any]] = {}
    observations: ClassVar[Mapping[str, str]] = {}
    success: ClassVar[str] = "is_success"
    packages: tuple[str, ...] = ("gymnasium",)

    def __init__(self, suite: Suite, rules: Rules) -> None:
        super().__init__(suite, rules)
        import gymnasium

        limit = {"max_episode_steps": rules.max_steps} if rules.max_steps else {}
        self.env: Any = gymnasium.make(self.environment, **{"render_mode": "rgb_array", **self.options, **limit})
        if not (self.env.spec and self.env.spec.max_episode_steps):
            raise UserError(f"{self.environment} has no time limit. Give max_episode_steps in its `options`.")

    @classmethod
    def problems(cls) -> Iterator[str]:
        if not importlib.util.find_spec("gymnasium"):
            yield "Gymnasium is not installed. Run `pip install gymnasium`."

    def request(self, observation: Any) -> dict[str, Any]:
        """The robot's request for an observation, without the prompt."""
        return {key: self._find(observation, path, "observations") for key, path in self.observations.items()}

    def command(self, action: np.ndarray) -> Any:
        """What the environment takes for the robot's action. By default that is the action, clipped to its space."""
        space = self.env.action_space
        if not hasattr(space, "low") or space.low.size != action.size:
            raise UserError(
                f"{self.environment} takes {space}, and the robot {self.suite.robot.name} has {action.size} actions. "
                "Correct the robot, or give the simulator a method `command`."
            )
        return action.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)

    def has_succeeded(self, observation: Any, info: Mapping[str, Any]) -> bool:
        """Whether the task is done after the step that has returned these."""
        return bool(self._find(info, self.success, "success"))

    def reset(self, task: int, rng: np.random.Generator, state: int = 0) -> None:
        self.task, (self._observation, _) = task, self.env.reset(seed=int(rng.integers(2**31)))

    def observe(self) -> dict[str, Any]:
        return {"prompt": self.instructions[self.task], **self.request(self._observation)}

    def step(self, action: np.ndarray) -> Transition:
        self._observation, reward, terminated, truncated, info = self.env.step(self.command(action))
        if self.has_succeeded(self._observation, info):
            return Transition(float(reward), "success")
        return Transition(float(reward), "failure" if terminated else None, bool(truncated))

    def render(self) -> np.ndarray:
        return self.env.render()

    def _find(self, tree: Any, path: str, attribute: str) -> Any:
        for key in filter(None, path.split("/")):
            if not isinstance(tree, Mapping) or key not in tree:
                has = f"the keys {', '.join(tree) or 'none'}" if isinstance(tree, Mapping) else "no keys"
                raise UserError(
                    f"{self.environment} gives no {path!r}, and has {has} there. Correct `{attribute}` in "
                    f"{type(self).__name__}."
                )
            tree = tree[key]
        return tree
