"""The space in which the model sees states and actions: conventions, deltas and padding."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from robots import deltas
from robots.spec import Joint, Robot
from robots.transforms.chain import Chain, Sample, Transform

_Conversion = Callable[[np.ndarray], np.ndarray]

# ALOHA reports a gripper's opening and takes a motor angle, each as a fraction of its range. pi0 was pre-trained on
# the motor's angle, from another zero. Lengths are in metres and angles in radians.
_OPENING_RANGE = (0.01844, 0.058)
_HORN_RADIUS, _LINK_LENGTH = 0.022, 0.036
_MOTOR_RANGE = (-0.6213, 1.4910)
_PI_RANGE = (0.5476, 1.6296)


def _gripper_state_to_pi(fraction: np.ndarray) -> np.ndarray:
    opening = _OPENING_RANGE[0] + fraction * np.ptp(_OPENING_RANGE)
    sine = (_HORN_RADIUS**2 + opening**2 - _LINK_LENGTH**2) / (2 * _HORN_RADIUS * opening)
    return (np.arcsin(np.clip(sine, -1, 1)) - _PI_RANGE[0]) / np.ptp(_PI_RANGE)


def _gripper_action_to_pi(fraction: np.ndarray) -> np.ndarray:
    return _MOTOR_RANGE[0] + fraction * np.ptp(_MOTOR_RANGE) - _PI_RANGE[0]


def _gripper_action_from_pi(angle: np.ndarray) -> np.ndarray:
    return (angle + _PI_RANGE[0] - _MOTOR_RANGE[0]) / np.ptp(_MOTOR_RANGE)


_STATE_TO_PI: dict[str, _Conversion] = {"mirrored": np.negative, "aloha_gripper": _gripper_state_to_pi}
_ACTION_TO_PI: dict[str, _Conversion] = {"mirrored": np.negative, "aloha_gripper": _gripper_action_to_pi}
_ACTION_FROM_PI: dict[str, _Conversion] = {"mirrored": np.negative, "aloha_gripper": _gripper_action_from_pi}


@attrs.frozen
class PiConvention(Transform):
    """Converts each joint from its own convention to that of pi0's pre-training data."""

    robot: Robot

    def forward(self, sample: Sample) -> Sample:
        converted = {"state": _convert(sample["state"], self.robot.state, _STATE_TO_PI)}
        if "actions" in sample:
            converted["actions"] = _convert(sample["actions"], self.robot.actions, _ACTION_TO_PI)
        return {**sample, **converted}

    def inverse(self, sample: Sample) -> Sample:
        return {**sample, "actions": _convert(sample["actions"], self.robot.actions, _ACTION_FROM_PI)}


def _convert(values: np.ndarray, joints: Sequence[Joint], conversions: Mapping[str, _Conversion]) -> np.ndarray:
    values = np.array(values, np.float64)
    for index, joint in enumerate(joints):
        if joint.convention in conversions:
            values[..., index] = conversions[joint.convention](values[..., index])
    return values


@attrs.frozen
class DeltaActions(Transform):
    """Makes all steps of a chunk relative to the current state, on the masked dimensions.

    Attributes:
        sources: For each masked dimension in turn, the index of the state's value. None takes the same index.
    """

    mask: tuple[bool, ...]
    sources: tuple[int, ...] | None = attrs.field(default=None, repr=False)  # stored statistics hash the `repr`

    def forward(self, sample: Sample) -> Sample:
        return self._shift(sample, -1) if "actions" in sample else sample

    def inverse(self, sample: Sample) -> Sample:
        return self._shift(sample, +1)

    def _shift(self, sample: Sample, sign: int) -> Sample:
        dimensions = np.flatnonzero(self.mask)
        actions, sources = np.array(sample["actions"], np.float64), np.array(self.sources or dimensions, int)
        actions[..., dimensions] += sign * np.asarray(sample["state"], np.float64)[..., None, sources]
        return {**sample, "actions": actions}


@attrs.frozen
class Pad(Transform):
    """Widens the state and the actions with zeros. It never cuts them."""

    width: int

    def forward(self, sample: Sample) -> Sample:
        return {**sample, **{key: self._padded(sample[key]) for key in ("state", "actions") if key in sample}}

    def _padded(self, values: np.ndarray) -> np.ndarray:
        zeros = np.zeros((*values.shape[:-1], max(0, self.width - values.shape[-1])), values.dtype)
        return np.concatenate([values, zeros], axis=-1)


def action_space(robot: Robot, *, adapt_to_pi: bool, delta: bool, delta_from: Sequence[str] | None = None) -> Chain:
    """The transforms that come before normalisation: conventions and deltas. Statistics describe their result.

    Args:
        delta_from: For each action, the state joint that is subtracted, or "none". None pairs them by place.
    """
    steps: list[Transform] = []
    if adapt_to_pi and any(joint.convention != "pi" for joint in robot.state + robot.actions):
        steps.append(PiConvention(robot))
    if delta:
        pairs = deltas.stated(robot, delta_from)
        sources = tuple(index for index in pairs if index is not None)
        steps.append(DeltaActions(tuple(index is not None for index in pairs), sources if delta_from else None))
    return Chain(*steps)
