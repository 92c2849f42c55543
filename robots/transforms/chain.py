"""Transforms, and chains of them that run in both directions."""

from collections.abc import Mapping
from typing import Any

Sample = Mapping[str, Any]
"""`state` [S], `actions` [T, A] in training, `prompt`, and `image` and `image_mask` by slot.

Those of trainbook's transforms that change the state and the actions also take leading batch axes.
"""


class Transform:
    """One step. It returns a new sample and leaves the arrays of its input as they are."""

    def forward(self, sample: Sample) -> Sample:
        """Towards the model."""
        return sample

    def inverse(self, sample: Sample) -> Sample:
        """Towards the robot. The sample holds the predicted `actions`, and the `state` as the model saw it."""
        return sample


class Chain(Transform):
    def __init__(self, *steps: Transform) -> None:
        self.steps = steps

    def forward(self, sample: Sample) -> Sample:
        for step in self.steps:
            sample = step.forward(sample)
        return sample

    def inverse(self, sample: Sample) -> Sample:
        for step in reversed(self.steps):
            sample = step.inverse(sample)
        return sample
