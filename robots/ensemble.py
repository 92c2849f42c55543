"""ACT's temporal ensembling, for evaluations and for a robot's client. It needs only NumPy."""

import numpy as np

from robots.errors import UserError


class Ensemble:
    """Averages what the chunks of one episode have predicted for each step.

    Args:
        decay: The i-th oldest prediction for a step has the weight `exp(-decay * i)`.
    """

    def __init__(self, decay: float = 0.01) -> None:
        self._decay, self._chunks = decay, list[np.ndarray]()

    def take(self, chunk: np.ndarray, count: int = 1) -> np.ndarray:
        """Add a chunk [steps, width] that begins now, and return the `count` actions to carry out next."""
        if not 0 < count <= len(chunk):
            raise UserError(f"A chunk of {len(chunk)} actions cannot give {count}.")
        self._chunks.append(np.array(chunk, np.float64))
        actions = np.stack([self._mean(step) for step in range(count)])
        self._chunks = [own[count:] for own in self._chunks if len(own) > count]
        return actions

    def _mean(self, step: int) -> np.ndarray:
        predictions = [chunk[step] for chunk in self._chunks if step < len(chunk)]
        exponents = -self._decay * np.arange(len(predictions))
        return np.average(predictions, axis=0, weights=np.exp(exponents - exponents.max()))
