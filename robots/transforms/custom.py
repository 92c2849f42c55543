"""Users' own transforms, which configs name."""

import contextlib
import hashlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np

from robots.errors import DataError, UserError
from robots.named import LIST_THE_FILE, TRANSFORMS
from robots.spec import Robot
from robots.transforms.chain import Sample, Transform

Kind = TypeVar("Kind", bound=type[Transform])


def register(name: str) -> Callable[[Kind], Kind]:
    """Decorates a `Transform` class that takes no arguments, so that `data.transforms` can name it."""
    if not isinstance(name, str):
        raise UserError('A transform is registered under a name: @transforms.register("my_transform").')

    def add(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, Transform)):
            raise UserError(f"The transform {name!r} must be a subclass of robots.transforms.Transform.")
        return TRANSFORMS.add(name, kind, kind)

    return add


@attrs.frozen
class Custom(Transform):
    """Runs a user's transform on one sample at a time, in the robot's own widths, and on copies that it may change.

    Attributes:
        source_digest: A hash of the class's source, so that statistics go stale when the source is edited.
    """

    name: str
    robot: Robot
    source_digest: str
    _transform: Transform = attrs.field(eq=False, repr=False)

    @classmethod
    def named(cls, name: str, robot: Robot) -> "Custom":
        kind, source = TRANSFORMS.find(name, LIST_THE_FILE), ""
        with contextlib.suppress(OSError, TypeError):  # typed at a prompt
            source = inspect.getsource(kind)
        return cls(name, robot, hashlib.sha256(source.encode()).hexdigest(), kind())

    def forward(self, sample: Sample) -> Sample:
        return self._apply(self._transform.forward, sample)

    def inverse(self, sample: Sample) -> Sample:
        widths = {"state": len(self.robot.state), "actions": len(self.robot.actions)}
        return self._apply(self._transform.inverse, {key: sample[key][..., :width] for key, width in widths.items()})

    def _apply(self, function: Callable[[Sample], Sample], sample: Sample) -> Sample:
        numbers = {key: np.asarray(sample[key]) for key in ("state", "actions") if key in sample}
        if numbers["state"].ndim > 1:
            rows = [
                self._apply(function, dict(zip(numbers, row, strict=True)))
                for row in zip(*numbers.values(), strict=True)
            ]
            return {**sample, **{key: np.stack([row[key] for row in rows]) for key in numbers}}

        given: dict[str, Any] = {
            "prompt": "",
            **sample,
            **{key: array.astype(np.float64) for key, array in numbers.items()},
        }
        given["image"] = {slot: picture.copy() for slot, picture in sample.get("image", {}).items()}
        try:
            result = function(given)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
            raise DataError(f"The transform {self.name!r} raised {error!r}{place}.") from error
        for key, array in numbers.items():
            if (
                not isinstance(result, dict)
                or np.shape(result.get(key, ())) != array.shape
                or not np.isfinite(result[key]).all()
            ):
                raise DataError(
                    f"The transform {self.name!r} must return the sample, with finite {key} of shape {array.shape}."
                )
        return {**given, **result, **{key: np.asarray(result[key]) for key in numbers}}
