"""Transforms, and chains of them that run in both directions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Sample = Mapping[str, Any]
"""One frame: `state` [S], `actions` [T, A] in training, `prompt`, and `image` and `image_mask` by slot.

The built-in transforms that change the state and the actions also take leading batch axes.
"""


class Transform:
    """One step between a robot's sample and a model's.

    A built-in transform returns a new sample, and leaves its input as it is. A user's own is given copies, which it
    may change.
    """

    def forward(self, sample: Sample) -> Sample:
        """Transform a sample on its way to the model."""
        return sample

    def in_training(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Change a sample that is trained on, after `forward`. Statistics, validation and inference leave this out.

        `rng` follows from the run's seed, the step and the sample's place in the batch.
        """
        return sample

    def inverse(self, sample: Sample) -> Sample:
        """Undo the transform on the way back to the robot.

        The sample holds the predicted `actions`, and the `state` as the model saw it.
        """
        return sample


class Chain(Transform):
    """Runs transforms in order, and their inverses in reverse order."""

    def __init__(self, *steps: Transform) -> None:
        self.steps = steps

    def forward(self, sample: Sample, rng: np.random.Generator | None = None) -> Sample:
        """Transform a sample. With `rng` it is one that is trained on."""
        for step in self.steps:
            sample = step.forward(sample)
            sample = sample if rng is None else step.in_training(sample, rng)
        return sample

    def inverse(self, sample: Sample) -> Sample:
        for step in reversed(self.steps):
            sample = step.inverse(sample)
        return sample
