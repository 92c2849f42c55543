"""A task in which latency hurts, and an entry for it. `under_latency.py` runs it.

A pointer drives up a table and has to pass a disc. The expert swerves to either side, by chance and at the last moment.
A policy that is asked before the swerve may answer with the other side than the one that the robot has taken since.
"""

import attrs
import numpy as np

import registry
from robots import Joint, Robot, suites
from robots.sim import Simulator, Transition

RADIUS, SPEED, TIME_LIMIT = 0.2, 0.04, 80
CART = Robot(
    name="swerving_cart",
    state=(Joint("x", unit="m"), Joint("y", unit="m")),
    actions=(Joint("dx", unit="m", kind="displacement"), Joint("dy", unit="m", kind="displacement")),
    cameras=(),
    control_hz=20.0,
)


class Swerve(Simulator):
    instructions = ("pass",)

    def reset(self, task, rng, state=0):
        self.at, self.side, self.steps = np.array([0, rng.uniform(-1.3, -0.7)]), rng.choice([-1, 1]), 0

    def observe(self):
        return {"state": self.at.copy(), "prompt": "pass"}

    def step(self, action):
        self.at, self.steps = self.at + action.clip(-SPEED, SPEED), self.steps + 1
        if np.hypot(*self.at) < RADIUS:
            return Transition(outcome="failure")
        return Transition(1.0, "success") if self.at[1] > 0.4 else Transition(timed_out=self.steps == TIME_LIMIT)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def expert_action(self):
        lane = 0.32 * self.side * (self.at[1] > -0.44)
        return np.array([np.clip(lane - self.at[0], -SPEED, SPEED), SPEED])


suites.register(suites.Suite(name="swerve", simulator=Swerve, robot=CART))
demo = registry.get("demo")
registry.register(
    attrs.evolve(
        demo,
        name="swerve",
        backend="torch",
        model=attrs.evolve(demo.model, pi05=False, action_horizon=16),
        data=registry.LeRobotData(repo_id="builtin:swerve", robot=CART, expert_episodes=500),
        algorithm=registry.Supervised(augment=False),
        wandb_enabled=False,
    )
)
