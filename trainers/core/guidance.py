"""How real-time chunking (arXiv 2506.07339) draws a new chunk towards the actions that a robot has left."""

from typing import Literal

import attrs
import numpy as np

Mask = Literal["exp", "linear", "zeros", "ones"]


@attrs.frozen(kw_only=True)
class Guidance:
    """The settings of guidance at inference.

    Attributes:
        mask: How the pull fades over the actions that follow the delay.
        max_gain: The limit of the pull. None is the number of Euler steps, at which a step never overshoots.
        jacobian: Whether the error is pulled back through the model, as in the paper. LeRobot leaves that out.
    """

    mask: Mask = "exp"
    max_gain: float | None = None
    jacobian: bool = True

    def weights(self, remaining: np.ndarray, delay: np.ndarray, horizon: int) -> np.ndarray:
        """The pull on each step [B, horizon], for the numbers [B] of remaining actions and of steps of delay."""
        steps, remaining, delay = np.arange(horizon), remaining[:, None], delay[:, None]
        share = np.clip((remaining - steps) / (remaining - delay + 1), 0, 1)
        fading = {"exp": share * np.expm1(share) / np.expm1(1), "linear": share, "zeros": 0, "ones": 1}[self.mask]
        return (np.where(steps < delay, 1, fading) * (steps < remaining)).astype(np.float32)

    def gains(self, times: np.ndarray) -> np.ndarray:
        """The pull at each Euler step's time, where 1 is noise."""
        with np.errstate(divide="ignore"):
            return np.minimum(self.max_gain or len(times), (times**2 + (1 - times) ** 2) / (times * (1 - times)))
