"""Reads requests in a robot's own message format."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from robots.errors import DataError, Findings, did_you_mean
from robots.spec import SLOTS, Robot, in_slot_order
from robots.transforms.chain import Sample, Transform
from robots.transforms.images import as_array, as_picture

_DEEPEST = 16


@attrs.frozen
class ReadRequest(Transform):
    """Finds the state and the pictures under the robot's keys. Slots without a picture are black and masked.

    Attributes:
        slots: The inputs that the model was trained with. Pictures for the others are ignored.
    """

    robot: Robot
    slots: Collection[str] = SLOTS

    def forward(self, sample: Sample) -> Sample:
        request, findings = dict(_flattened(sample)), Findings(DataError)
        cameras = [camera for camera in self.robot.cameras if camera.slot in self.slots]
        for key in (*self.robot.state_keys, *(camera.key for camera in cameras if camera.required)):
            if key not in request:
                findings.add(f"The request lacks {key!r}.{did_you_mean(key, request)} It has: {', '.join(request)}.")
        known = [camera.key for camera in self.robot.cameras]
        for key in request:
            if key.startswith("images/") and key not in known:
                findings.add(f"{self.robot.name} has no camera {key!r}. It has: {', '.join(known)}.")
        findings.raise_if_any()

        pictures = {
            camera.slot: as_picture(request[camera.key], camera.key) for camera in cameras if camera.key in request
        }
        black = np.zeros(next((picture.shape for picture in pictures.values()), (1, 1, 3)), np.uint8)
        slots = in_slot_order((*SLOTS, *self.slots))
        return {
            "state": self._state(request),
            "image": {slot: pictures.get(slot, black) for slot in slots},
            "image_mask": {slot: np.bool_(slot in pictures) for slot in slots},
            **{key: request[key] for key in ("actions", "prompt") if key in request},
        }

    def inverse(self, sample: Sample) -> Sample:
        return {"actions": sample["actions"][..., : len(self.robot.actions)]}

    def _state(self, request: Mapping[str, Any]) -> np.ndarray:
        parts = [np.atleast_1d(as_array(request[key], key)) for key in self.robot.state_keys]
        if all(part.ndim == 1 and part.dtype.kind in "biuf" for part in parts):
            state = np.concatenate(parts)
            if len(state) == len(self.robot.state) and np.isfinite(state).all():
                return state
        raise DataError(
            f"{' + '.join(self.robot.state_keys)} must be {len(self.robot.state)} finite numbers, not "
            f"{' + '.join(np.array2string(part, threshold=64) for part in parts)}."
        )


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        key = key.decode(errors="replace") if isinstance(key, bytes) else key
        if isinstance(value, Mapping) and prefix.count("/") < _DEEPEST:
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
