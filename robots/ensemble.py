"""The actions that a robot has before it, from the chunks that a policy has sent. It needs only NumPy."""

import numpy as np

from robots.errors import UserError


class Ensemble:
    """Averages what the chunks of one episode have predicted for each step, as ACT's temporal ensembling does.

    Args:
        decay: The i-th oldest prediction for a step has the weight `exp(-decay * i)`. None takes the newest alone.
    """

    def __init__(self, decay: float | None = 0.01) -> None:
        self._decay, self._chunks = decay, list[np.ndarray]()

    def __len__(self) -> int:
        """The number of actions that are left."""
        return max(map(len, self._chunks), default=0)

    def add(self, chunk: np.ndarray) -> None:
        """Add a chunk [steps, width] whose first action is the next to be taken."""
        self._chunks = [*([] if self._decay is None else self._chunks), np.array(chunk, np.float64)]

    def peek(self, count: int) -> np.ndarray:
        """The next `count` actions."""
        if not 0 <= count <= len(self):
            raise UserError(f"{count} actions are wanted, and {len(self)} are left. Add a chunk first.")
        return np.array([self._mean(step) for step in range(count)])

    def take(self, count: int = 1) -> np.ndarray:
        """The next `count` actions, which then count as carried out."""
        actions = self.peek(count)
        self._chunks = [own[count:] for own in self._chunks if len(own) > count]
        return actions

    def _mean(self, step: int) -> np.ndarray:
        predictions = [chunk[step] for chunk in self._chunks if step < len(chunk)]
        if len(predictions) == 1:
            return predictions[0]
        exponents = -(self._decay or 0) * np.arange(len(predictions))
        return np.average(predictions, axis=0, weights=np.exp(exponents - exponents.max()))
