"""Users' own transforms, which configs name or hold as values."""

import contextlib
import copy
import hashlib
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np

from robots import code
from robots.errors import DataError, UserError
from robots.named import LIST_THE_FILE, TRANSFORMS
from robots.randomness import generator
from robots.spec import Joint, Robot
from robots.transforms.chain import Sample, Transform

Kind = TypeVar("Kind", bound=type[Transform])


def register(name: str) -> Callable[[Kind], Kind]:
    """Decorates a `Transform` class, so that `data.transforms` can hold it.

    Its name stands for an instance that is made without arguments. An attrs class can also be held as a value, whose
    fields are then flags.
    """
    if not isinstance(name, str):
        raise UserError('A transform is registered under a name: @transforms.register("my_transform").')

    def add(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, Transform)):
            raise UserError(f"The transform {name!r} must be a subclass of robots.transforms.Transform.")
        return TRANSFORMS.add(name, kind, kind)

    return add


def get(name: str) -> Any:
    """The `Transform` class that is registered under `name`."""
    return TRANSFORMS.find(name, LIST_THE_FILE)


@attrs.frozen
class Custom(Transform):
    """Runs a user's transform on one sample at a time, without padding, and on copies that it may change.

    Attributes:
        robot: The robot whose joints the transform is given.
        source_digest: A hash of its code, its fields and one output, so that statistics go stale when one changes.
        result: The robot whose joints it gives. It is `robot` unless the transform changes a width.
    """

    name: str
    robot: Robot
    source_digest: str
    _transform: Transform = attrs.field(eq=False, repr=False)
    result: Robot = attrs.field(default=attrs.Factory(lambda self: self.robot, takes_self=True), repr=False)

    @classmethod
    def named(cls, name: str, robot: Robot, value: Any = None) -> "Custom":
        """The transform that is registered under `name`: a copy of `value`, or else one made without arguments."""
        kind = get(name)

        def made() -> Transform:
            try:
                return kind() if value is None else copy.deepcopy(value)
            except Exception as error:
                raise DataError(f"The transform {name!r} cannot be made without arguments: {error}.") from error

        fields = () if value is None else attrs.astuple(value, filter=lambda field, _: field.init)
        result, outputs = _tried(name, made(), robot)
        digest = hashlib.sha256(repr((code.digest(kind), fields, outputs)).encode()).hexdigest()
        return cls(name, robot, digest, made(), result)

    @property
    def acts_in_training(self) -> bool:
        return type(self._transform).in_training is not Transform.in_training

    def forward(self, sample: Sample) -> Sample:
        return self._apply(self._transform.forward, sample, self.result)

    def in_training(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if not self.acts_in_training:
            return sample
        return self._apply(lambda own: self._transform.in_training(own, rng), sample, self.result)

    def inverse(self, sample: Sample) -> Sample:
        given = {key: sample[key][..., : len(getattr(self.result, key))] for key in ("state", "actions")}
        return self._apply(self._transform.inverse, given, self.robot, any_state=True)

    def _apply(
        self, function: Callable[[Sample], Sample], sample: Sample, to: Robot, *, any_state: bool = False
    ) -> Sample:
        numbers = {key: np.asarray(sample[key]) for key in ("state", "actions") if key in sample}
        if numbers["state"].ndim > 1:
            rows = [
                self._apply(function, dict(zip(numbers, row, strict=True)), to, any_state=any_state)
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
            frames = [own for own in traceback.extract_tb(error.__traceback__) if own.filename != __file__]
            place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
            raise DataError(f"The transform {self.name!r} raised {error!r}{place}.") from error
        for key, array in numbers.items():
            shape = (*array.shape[:-1], len(getattr(to, key)))
            found = np.shape(result.get(key, ())) if isinstance(result, dict) else ()
            if (
                not (found == shape or (any_state and key == "state" and any(found)))
                or not np.isfinite(result[key]).all()
            ):
                raise DataError(
                    f"The transform {self.name!r} must return the sample, with finite {key} of shape {shape}."
                )
        return {**given, **result, **{key: np.asarray(result[key]) for key in numbers}}


def _tried(name: str, transform: Transform, robot: Robot) -> tuple[Robot, list[list[float]]]:
    """Try a transform on a made-up sample, and return the robot whose joints it gives, and its outputs.

    Where a width changes, a value that has passed unchanged keeps its joint. The others are new joints, without a unit.
    A transform that cannot take the sample has to keep the widths.
    """
    rng, changed = generator(0, "widths"), dict[str, Any]()
    given = {
        "state": rng.uniform(0.1, 0.9, len(robot.state)),
        "actions": rng.uniform(0.1, 0.9, (2, len(robot.actions))),
    }
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        result = transform.forward({**copy.deepcopy(given), "prompt": "", "image": {}})
        before, after = (
            [np.atleast_2d(own[key])[0].astype(np.float32).tolist() for key in given] for own in (given, result)
        )
        for key, old, new in zip(given, before, after, strict=True):
            joints = dict(zip(old, getattr(robot, key), strict=True))
            if len(new) != len(old):
                changed[key] = [joints.pop(own, Joint(f"{name}_{key}_{index}", "")) for index, own in enumerate(new)]
        return attrs.evolve(robot, **changed), after
    return robot, []
