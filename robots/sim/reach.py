"""The built-in simulator, in which a pointer goes to the named one of three coloured objects.

Only the camera tells where they are, and only the prompt which.
"""

import functools
import itertools
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from robots.catalog import ALOHA, LIBERO
from robots.sim.interface import Simulator, Transition

_COLOURS = {"red": (240, 30, 30), "green": (30, 220, 30), "blue": (30, 50, 245)}
_TABLE, _POINTER = (128, 128, 128), (255, 255, 255)

# The table spans [-1, 1] in x and y.
_OBJECT_RADIUS, _POINTER_RADIUS = 0.17, 0.06
_TOUCH = _OBJECT_RADIUS + _POINTER_RADIUS
_MAX_MOVE = 0.25
_MAX_STEPS = 12
_CAMERA_SIZE = 56
_CLUMSY_AIM = np.array([0.33, 0.0])


class Reach(Simulator):
    """A pointer on a table with three objects.

    An action is the position to move towards. Touching another object, or running out of time, is a failure.
    """

    instructions = tuple(f"go to {colour}" for colour in _COLOURS)

    def reset(self, task: int, rng: np.random.Generator, state: int = 0) -> None:
        self._target, self._steps = task, 0
        while True:
            points = rng.uniform(-0.8, 0.8, (1 + len(_COLOURS), 2))
            self._pointer, self._objects = points[0], points[1:]
            if all(np.hypot(*(a - b)) > 0.55 for a, b in itertools.combinations(points, 2)) and self._ways_are_clear():
                return

    def observe(self) -> dict[str, Any]:
        return {"state": self._pointer.astype(np.float32), "image": self._draw(_CAMERA_SIZE), "prompt": self._prompt}

    def step(self, action: np.ndarray) -> Transition:
        self._pointer = np.clip(self._towards(action), -1, 1)
        self._steps += 1
        distances = np.hypot(*(self._objects - self._pointer).T)
        if distances.min() < _TOUCH:
            return Transition(1.0, "success") if distances.argmin() == self._target else Transition(0.0, "failure")
        return Transition(timed_out=self._steps == (self.rules.max_steps or _MAX_STEPS))

    def render(self) -> np.ndarray:
        image = Image.fromarray(self._draw(256))
        ImageDraw.Draw(image).text((6, 2), self._prompt, fill=_POINTER, font_size=16)
        return np.asarray(image)

    def expert_action(self) -> np.ndarray:
        return self._objects[self._target]

    @property
    def _prompt(self) -> str:
        return self.instructions[self._target]

    def _towards(self, goal: np.ndarray) -> np.ndarray:
        move = goal - self._pointer
        return self._pointer + move * _MAX_MOVE / max(float(np.hypot(*move)), _MAX_MOVE)

    def _ways_are_clear(self) -> bool:
        """Whether each object can be reached in a straight line, so that the layout does not give away the target."""
        for goal, other in itertools.permutations(self._objects - self._pointer, 2):
            nearest = goal * np.clip(other @ goal / (goal @ goal), 0, 1)
            if np.hypot(*(other - nearest)) < _TOUCH + 0.1:
                return False
        return True

    def _draw(self, size: int) -> np.ndarray:
        picture = np.full((size, size, 3), _TABLE, np.uint8)
        discs = [
            (centre, _OBJECT_RADIUS, colour) for centre, colour in zip(self._objects, _COLOURS.values(), strict=True)
        ]
        for (x, y), radius, colour in (*discs, (self._pointer, _POINTER_RADIUS, _POINTER)):
            pixels = _pixel_centres(size)
            picture[(pixels - x) ** 2 + (pixels[:, None] + y) ** 2 < radius**2] = colour
        return picture


class ClumsyReach(Reach):
    """`Reach` with an expert that aims beside the object, so that a policy which imitates it has much left to learn."""

    expert_is_flawed = True

    def expert_action(self) -> np.ndarray:
        return super().expert_action() + _CLUMSY_AIM


class ReachAsLibero(Reach):
    """`Reach` with LIBERO's requests and actions, for `--tiny`. An action's first two numbers are a displacement."""

    def observe(self) -> dict[str, Any]:
        picture, state = self._draw(_CAMERA_SIZE), np.pad(self._pointer, (0, len(LIBERO.state) - 2))
        pictures = {camera.key: picture for camera in LIBERO.cameras}
        return {"observation/state": state, **pictures, "prompt": self._prompt}

    def step(self, action: np.ndarray) -> Transition:
        return super().step(self._pointer + _MAX_MOVE * action[:2])

    def expert_action(self) -> np.ndarray:
        move = self._towards(super().expert_action()) - self._pointer
        return np.pad(move / _MAX_MOVE, (0, len(LIBERO.actions) - 2))


class ReachAsAloha(Reach):
    """`Reach` with ALOHA's requests and actions, for `--tiny`. The first two joints are the pointer."""

    def observe(self) -> dict[str, Any]:
        state = np.pad(self._pointer, (0, len(ALOHA.state) - 2))
        return {"state": state, "images": {"cam_high": self._draw(_CAMERA_SIZE)}, "prompt": self._prompt}

    def step(self, action: np.ndarray) -> Transition:
        return super().step(action[:2])

    def expert_action(self) -> np.ndarray:
        return np.pad(super().expert_action(), (0, len(ALOHA.actions) - 2))


@functools.cache
def _pixel_centres(size: int) -> np.ndarray:
    return (2 * np.arange(size) + 1) / size - 1
