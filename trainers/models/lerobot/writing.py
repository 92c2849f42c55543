"""Writes the features, processors and statistics of a policy of ours as LeRobot's."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from registry.schema import LeRobotData
from robots import transforms
from robots.errors import UserError, abridged
from trainers.checkpoint.folder import CONFIG
from trainers.data.chain import action_space
from trainers.models.lerobot import reading
from trainers.models.lerobot.reading import ACTION, AFTER, BEFORE, STATE, Scale

_STEPS = {
    transforms.Custom: "your own transforms",
    transforms.PiConvention: "pi0's joint conventions",
    transforms.DeltaActions: "delta actions that are not taken place by place",
    transforms.RelativePoses: "relative poses",
}
_MARK = "(absolute)"


def check_carries(folder: Path, data: Any, slots: Sequence[str], own: Mapping[str, object]) -> None:
    """Refuse a policy that LeRobot could not reproduce. `own` says which of its family's obstacles it has."""
    if found := [*_obstacles(data, slots), *(text for text, holds in own.items() if holds)]:
        raise UserError(
            f"{folder} was trained with {abridged(found)}, which LeRobot cannot reproduce. Use `trainbook serve`, or "
            "train without."
        )


def step(name: str, **config: Any) -> dict[str, Any]:
    return {"registry_name": name, "config": config}


def files(
    settings: Mapping[str, Any],
    data: Any,
    cameras: Mapping[str, Sequence[int]],
    normalize: transforms.Normalize,
    *,
    pixels: Scale | None = None,
    prompt: Sequence[dict[str, Any]] = (),
) -> dict[str, bytes]:
    """The files of a folder, by name.

    Args:
        settings: What `config.json` has besides the features and their normalisation.
        cameras: The height and width of each slot.
        pixels: The normalisation of the pictures, if they have one.
        prompt: The steps that tokenise.
    """
    robot, mode = data.robot, "QUANTILES" if normalize.quantiles else "MEAN_STD"
    pictures = {_camera_key(data, slot): {"type": "VISUAL", "shape": [3, *size]} for slot, size in cameras.items()}
    inputs = {STATE: {"type": "STATE", "shape": [len(robot.state)]}} | pictures
    outputs = {ACTION: {"type": "ACTION", "shape": [len(robot.actions)]}}
    modes = {"VISUAL": "MEAN_STD" if pixels else "IDENTITY", "STATE": mode, "ACTION": mode}
    stats: dict[str, np.ndarray] = {}
    for key, name in ((STATE, "state"), (ACTION, "actions")):
        centre, width = (array[: len(getattr(robot, name))] for array in normalize.centre_and_scale(name))
        own = {"q01": centre - width, "q99": centre + width} if normalize.quantiles else {"mean": centre, "std": width}
        stats |= {f"{key}.{kind}": array for kind, array in own.items()}
    for kind, array in zip(("mean", "std"), pixels or (), strict=False):
        stats |= {f"{key}.{kind}": array.reshape(3, 1, 1) for key in pictures}

    relative, absolute = [], []
    for delta in action_space(data).steps:  # `check_carries` has let no other kind pass
        assert isinstance(delta, transforms.DeltaActions)
        # LeRobot looks for each excluded word inside every name, so "joint_1" would exclude "joint_10" too.
        names = [joint.name + f" {_MARK}" * (not own) for joint, own in zip(robot.actions, delta.mask, strict=True)]
        relative = [step(reading.RELATIVE, enabled=True, exclude_joints=[_MARK], action_names=names)]
        absolute = [step(reading.ABSOLUTE, enabled=True)]
    device = step(reading.DEVICE, device="cpu", float_dtype=None)
    scale = step(reading.NORMALIZE, eps=1e-8, features=inputs | outputs, norm_map=modes)
    restore = step(reading.RESTORE, eps=1e-8, features=outputs, norm_map=modes)
    chains = {
        BEFORE: [step(reading.RENAME, rename_map={}), step(reading.BATCH), *relative, scale, *prompt, device],
        AFTER: [restore, *absolute, device],
    }
    written = {}
    for name, owner in ((BEFORE, scale), (AFTER, restore)):
        owner["state_file"] = f"{name}_step_{chains[name].index(owner)}_{owner['registry_name']}.safetensors"
        written[owner["state_file"]] = safetensors.numpy.save({key: stats[key].astype(np.float32) for key in stats})
    described: dict[str, Any] = {f"{name}.json": {"name": name, "steps": steps} for name, steps in chains.items()}
    features = {"input_features": inputs, "output_features": outputs, "normalization_mapping": modes}
    described[CONFIG] = {**settings, **features}
    return written | {name: json.dumps(content, indent=2).encode() for name, content in described.items()}


def _obstacles(data: Any, slots: Sequence[str]) -> Iterator[str]:
    """What a config's `data` section does to a robot's numbers that LeRobot's processors could not."""
    for own in action_space(data).steps:
        is_by_place = (
            isinstance(own, transforms.DeltaActions)
            and own.sources in (None, tuple(np.flatnonzero(own.mask)))
            and len(own.mask) <= len(data.robot.state)
        )
        if not is_by_place:
            yield _STEPS[type(own)]
    if any(getattr(data, field, ()) for field in ("state_joints", "action_joints", "joints_by_name")):
        yield "joints that are picked or reordered from the recorded ones"
    if any(len(getattr(data, field, ())) > 1 for field in ("state_keys", "action_sequence_keys")):
        yield "a state or an action that is joined from several columns"
    if not 0 < len({_camera_key(data, slot) for slot in slots}) == len(slots):
        yield "no camera, or two of one name"


def _camera_key(data: Any, slot: str) -> str:
    """LeRobot's key for a camera: the recording's column if that is known, and else from the robot's key."""
    recorded = data.cameras.by_slot() if isinstance(data, LeRobotData) else {}
    key = recorded.get(slot) or next(camera.key for camera in data.robot.cameras if camera.slot == slot)
    return key if key.startswith("observation.images.") else f"observation.images.{key.rpartition('/')[2]}"
