"""The description of a robot. Widths, masks and request keys all follow from it."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

import attrs

from robots.errors import UserError

Slot = str
"""The name under which a model receives a camera's pictures."""

SLOTS: tuple[Slot, ...] = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
"""The usual camera slots, in the order in which pi0 reads them. A model that takes every camera may have others."""

JointKind = Literal["position", "displacement", "velocity", "effort", "gripper"]

RELATIVE_KINDS: tuple[JointKind, ...] = ("position", "displacement")
"""The kinds of joint that delta actions make relative to the state."""


def in_slot_order(slots: Iterable[Slot]) -> tuple[Slot, ...]:
    """Sort camera slots: the usual ones first, in their order, and then the others by name."""
    return tuple(sorted(set(slots), key=lambda slot: (SLOTS.index(slot) if slot in SLOTS else len(SLOTS), slot)))


def _as_tuple(items: Iterable) -> tuple:
    return (items,) if isinstance(items, str) else tuple(items)


@attrs.frozen
class Joint:
    """One dimension of a robot's state or action.

    Attributes:
        kind: Delta actions subtract the state from positions and displacements, never from the other kinds.
        convention: How the robot's numbers relate to those that pi0 was pre-trained on: the same, of opposite
            sign, or through the linkage of an ALOHA gripper.
    """

    name: str
    unit: str = "rad"
    kind: JointKind = "position"
    convention: Literal["pi", "mirrored", "aloha_gripper"] = "pi"


@attrs.frozen
class Camera:
    """One camera of a robot.

    Attributes:
        key: Where a request holds the picture. A slash also reaches into nested dictionaries.
        slot: The name under which a model receives the picture. None is a camera that the model ignores.
            The usual names are `robots.SLOTS`: `base_0_rgb`, `left_wrist_0_rgb` and `right_wrist_0_rgb`.
        required: Whether a request without it is an error. Otherwise its slot is masked.
    """

    key: str
    slot: Slot | None
    required: bool = True


@attrs.frozen(kw_only=True)
class Robot:
    """A robot as a policy sees it: its joints, its cameras, and the keys of its requests.

    Attributes:
        state_keys: Where a request holds the state. Several are joined in order.
        asset_id: The name of this robot's statistics in the pre-trained checkpoints, if it has any there.
    """

    name: str
    state: tuple[Joint, ...] = attrs.field(converter=_as_tuple)
    actions: tuple[Joint, ...] = attrs.field(converter=_as_tuple)
    cameras: tuple[Camera, ...] = attrs.field(converter=_as_tuple)
    control_hz: float
    state_keys: tuple[str, ...] = attrs.field(default=("state",), converter=_as_tuple)
    asset_id: str | None = None

    def __attrs_post_init__(self) -> None:
        if not self.state or not self.actions:
            raise UserError(f"Robot {self.name!r} needs at least one joint in its state and one in its actions.")
        unique: dict[str, list[str]] = {
            "state joint": [joint.name for joint in self.state],
            "action joint": [joint.name for joint in self.actions],
            "camera key": [camera.key for camera in self.cameras],
            "camera slot": [camera.slot for camera in self.cameras if camera.slot],
        }
        for what, names in unique.items():
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise UserError(f"Robot {self.name!r} uses the {what} {repeated[0]!r} twice. Give each its own.")

    @property
    def delta_mask(self) -> tuple[bool, ...]:
        """For each action dimension, whether delta actions make it relative to the state."""
        return tuple(joint.kind in RELATIVE_KINDS for joint in self.actions)
