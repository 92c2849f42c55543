"""The lab's simulator: a cart has to drive onto a dock that only the ceiling camera shows."""

import numpy as np

from robots.sim import Simulator, Transition

DOCK_RADIUS, CART_RADIUS = 0.2, 0.1  # metres, on a floor from -1 to 1
TIME_LIMIT = 12  # actions


class Dock(Simulator):
    """An action is a velocity of at most 1 m/s. The reward is the distance gained, and 1 more for arriving."""

    instructions = ("drive to the dock",)

    def reset(self, task, rng, state=0):
        self.steps, self.cart, self.dock = 0, np.zeros(2), np.zeros(2)
        while self.distance() < 3 * DOCK_RADIUS:
            self.cart, self.dock = rng.uniform(-0.7, 0.7, (2, 2))

    def observe(self):
        return {"state": self.cart.astype(np.float32), "ceiling": self.draw(32), "prompt": self.instructions[0]}

    def step(self, action):
        before, velocity = self.distance(), action / max(1.0, np.hypot(*action))
        self.cart = np.clip(self.cart + velocity / self.suite.robot.control_hz, -1, 1)
        self.steps += 1
        gained = before - self.distance()
        if self.distance() < DOCK_RADIUS:
            return Transition(reward=gained + 1, outcome="success")
        return Transition(reward=gained, timed_out=self.steps == (self.rules.max_steps or TIME_LIMIT))

    def render(self):
        return self.draw(128)

    def expert_action(self):
        return (self.dock - self.cart) / self.distance()

    def distance(self):
        return float(np.hypot(*(self.dock - self.cart)))

    def draw(self, size):
        picture, axis = np.zeros((size, size, 3), np.uint8), np.linspace(-1, 1, size)
        for (x, y), radius, colour in (self.dock, DOCK_RADIUS, (0, 255, 0)), (self.cart, CART_RADIUS, (255, 0, 0)):
            picture[np.hypot(axis - x, axis[:, None] - y) < radius] = colour
        return picture
