"""The error of predicted actions in a robot's own units, as one number that compares any two policies."""

import numpy as np

_RESTING = 0.01  # of a joint's spread in the whole data


def spreads(recorded: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Each joint's standard deviation over the `recorded` actions [frames, joints].

    It is 0 for a joint that all but rests in them, compared with the `whole` data. Its jitter would outweigh all else.
    """
    own, usual = (
        np.where(np.ptp(values, axis=0) > 0, values.std(axis=0, dtype=np.float64), 0) for values in (recorded, whole)
    )
    return np.where(own > _RESTING * usual, own, 0)


def action_error(mean_squares: np.ndarray, spread: np.ndarray) -> float | None:
    """The mean over the moving joints of their root mean square error over their spread. None if no joint moves."""
    moves = spread > 0
    return float(np.mean(np.sqrt(mean_squares[moves]) / spread[moves])) if moves.any() else None
