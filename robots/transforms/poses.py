"""Makes the poses in a chunk of actions relative to where the end effector is."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from robots.errors import DataError, did_you_mean
from robots.spec import Joint, Robot
from robots.transforms.chain import Sample, Transform

_WIDTHS = {"quaternion_wxyz": 4, "quaternion_xyzw": 4, "axis_angle": 3, "6d_rows": 6, "6d_columns": 6}


@attrs.frozen
class RelativePoses(Transform):
    """Expresses each target pose in the frame of that arm's present pose. A pose is x, y, z and then a rotation.

    Attributes:
        rotation: The form of the rotations, which they keep.
        arms: For each arm, the index at which its pose begins in the actions, and in the state.
    """

    rotation: str
    arms: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, robot: Robot, rotation: str, arms: Sequence[str]) -> "RelativePoses":
        """The transform for arms that are named as "ACTION" or "ACTION:STATE", by the joint that is their x."""
        names, width = [arm.partition(":") for arm in arms], 3 + _WIDTHS[rotation]
        found = [
            (_start(robot.actions, one, width), _start(robot.state, other or one, width)) for one, _, other in names
        ]
        if (np.diff(sorted(start for start, _ in found)) < width).any():
            raise DataError(f"The poses of --data.relative-poses overlap, as each has {width} values in {rotation}.")
        return cls(rotation, tuple(found))

    def forward(self, sample: Sample) -> Sample:
        return self._moved(sample, back=False) if "actions" in sample else sample

    def inverse(self, sample: Sample) -> Sample:
        return self._moved(sample, back=True)

    def _moved(self, sample: Sample, *, back: bool) -> Sample:
        actions, width = np.array(sample["actions"], np.float64), 3 + _WIDTHS[self.rotation]
        state = np.asarray(sample["state"], np.float64)
        for start, own in self.arms:
            pose, here = actions[..., start : start + width], state[..., None, own : own + width]
            frame, target = self._matrices(here[..., 3:]), self._matrices(pose[..., 3:])
            if back:
                pose[..., :3] = here[..., :3] + (frame @ pose[..., :3, None])[..., 0]
                pose[..., 3:] = self._values(frame @ target, like=here[..., 3:])
            else:
                pose[..., :3] = (frame.mT @ (pose[..., :3] - here[..., :3])[..., None])[..., 0]
                pose[..., 3:] = self._values(frame.mT @ target, like=None)
        return {**sample, "actions": actions}

    def _matrices(self, values: np.ndarray) -> np.ndarray:
        flat = values.reshape(-1, values.shape[-1])
        if self.rotation.startswith("6d"):
            first = _unit(flat[:, :3])
            second = _unit(flat[:, 3:] - (first * flat[:, 3:]).sum(axis=1, keepdims=True) * first)
            found = np.stack([first, second, np.cross(first, second)], axis=1 if self.rotation == "6d_rows" else 2)
        elif self.rotation == "axis_angle":
            found = _rotations().from_rotvec(flat.copy()).as_matrix()
        else:
            found = _rotations().from_quat(_unit(flat)[:, self._as_xyzw]).as_matrix()
        return found.reshape(*values.shape[:-1], 3, 3)

    def _values(self, matrices: np.ndarray, like: np.ndarray | None) -> np.ndarray:
        """Rotations in this form. Of two spellings it takes the one nearer to `like`, or else the shorter turn."""
        shape = (*matrices.shape[:-2], -1)
        if self.rotation.startswith("6d"):
            return (matrices if self.rotation == "6d_rows" else matrices.mT)[..., :2, :].reshape(shape)
        turns = _rotations().from_matrix(matrices.reshape(-1, 3, 3))
        if self.rotation == "axis_angle":
            one = turns.as_rotvec().reshape(shape)
            other = one * (1 - 2 * np.pi / np.maximum(np.linalg.norm(one, axis=-1, keepdims=True), 1e-12))
        else:
            other = -(one := turns.as_quat(canonical=True)[:, np.argsort(self._as_xyzw)].reshape(shape))
        if like is None:
            return one
        near, far = (np.linalg.norm(own - like, axis=-1, keepdims=True) for own in (one, other))
        return np.where((near <= far) | ~one.any(axis=-1, keepdims=True), one, other)

    @property
    def _as_xyzw(self) -> list[int]:
        return [1, 2, 3, 0] if self.rotation == "quaternion_wxyz" else [0, 1, 2, 3]


def _rotations() -> Any:
    from scipy.spatial.transform import Rotation  # takes a third of a second

    return Rotation


def _unit(vectors: np.ndarray) -> np.ndarray:
    if not ((lengths := np.linalg.norm(vectors, axis=1, keepdims=True)) > 1e-6).all():
        raise DataError("A pose has no valid rotation. Check --data.relative-poses and --data.pose-rotation.")
    return vectors / lengths


def _start(joints: Sequence[Joint], name: str, width: int) -> int:
    names = [joint.name for joint in joints]
    if name not in names and not name.isdecimal():
        raise DataError(
            f"--data.relative-poses has {name!r}.{did_you_mean(name, names)} There are: {', '.join(names)}."
        )
    start = names.index(name) if name in names else int(name)
    if [joint.kind for joint in joints[start : start + width]] != ["position"] * width:
        found = ", ".join(names[start : start + width]) or "none"
        raise DataError(
            f"A pose is {width} positions, and from {name} on there are {found}. Correct --data.relative-poses or "
            "--data.pose-rotation. Displacements are relative already."
        )
    return start
