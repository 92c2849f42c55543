"""The files beside the weights in a LeRobot policy's folder: its features, its processors and their statistics."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import safetensors.numpy

from registry.schema import Cameras, LeRobotData
from robots import SLOTS, Camera, Joint, Robot, norm_stats, transforms
from robots.errors import UserError
from robots.files import read_json
from robots.norm_stats.files import Stats
from trainers.checkpoint.folder import CONFIG
from trainers.checkpoint.tensor_file import TensorFile
from trainers.data.chain import action_space
from trainers.data.statistics import Statistics

STATE, ACTION = "observation.state", "action"

_BEFORE, _AFTER = "policy_preprocessor", "policy_postprocessor"
_HARMLESS = ("rename_observations_processor", "to_batch_processor", "device_processor")
_BOUNDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
_STEPS = {
    transforms.Custom: "your own transforms",
    transforms.PiConvention: "pi0's joint conventions",
    transforms.DeltaActions: "delta actions",
    transforms.RelativePoses: "relative poses",
}
_OUR_EPSILON = 1e-6
_ASSUMED_FPS = 30.0


class Scale(NamedTuple):
    """Any of LeRobot's normalisations, as `(x - centre) / width`."""

    centre: np.ndarray
    width: np.ndarray


@attrs.frozen
class Folder:
    """A LeRobot policy's folder, in which the processors do nothing but rename and normalise.

    Attributes:
        settings: Its `config.json`.
        cameras: For each slot, the camera's key and its height and width.
        scales: The normalisation of each feature.
        sent_as: For a feature that is renamed, the key under which a robot sends it.
    """

    path: Path
    settings: Mapping[str, Any]
    cameras: Mapping[str, tuple[str, tuple[int, int]]]
    scales: Mapping[str, Scale]
    sent_as: Mapping[str, str]

    @classmethod
    def read(cls, path: Path) -> "Folder":
        if not all((path / f"{name}.json").is_file() for name in (_BEFORE, _AFTER)):
            raise UserError(
                f"{path} has no {_BEFORE}.json and {_AFTER}.json. Copy the whole folder, or if LeRobot 0.3 wrote it, "
                "run LeRobot's migrate_policy_normalization on it."
            )
        try:
            return cls._read(path)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"The JSON files in {path} are not LeRobot's: {error!r}. Copy them again.") from error

    @classmethod
    def _read(cls, path: Path) -> "Folder":
        settings = read_json(path / CONFIG)
        inputs, outputs = settings["input_features"], settings["output_features"]
        pictures = {key: tuple(own["shape"][1:]) for key, own in inputs.items() if own["type"] == "VISUAL"}
        if (inputs.keys() - pictures.keys(), list(outputs)) != ({STATE}, [ACTION]):
            raise UserError(f"{path} reads {', '.join(inputs)}. trainbook can give a policy {STATE} and pictures only.")
        before, after = (
            {step.get("registry_name") or step["class"]: step for step in read_json(path / f"{name}.json")["steps"]}
            for name in (_BEFORE, _AFTER)
        )
        scales = _scales(path, before.pop("normalizer_processor", None), inputs)
        scales |= _scales(path, after.pop("unnormalizer_processor", None), outputs)
        if unknown := [name for name in before | after if name not in _HARMLESS]:
            raise UserError(
                f"{path} has the processor {unknown[0]}, which trainbook cannot run. Serve it with LeRobot."
            )
        renamed = before[_HARMLESS[0]]["config"]["rename_map"] if _HARMLESS[0] in before else {}
        slots = [*SLOTS, *(f"camera_{number}" for number in range(len(SLOTS), len(pictures)))]
        cameras = dict(zip(slots, pictures.items(), strict=False))
        return cls(path, settings, cameras, scales, {new: old for old, new in renamed.items()})

    @property
    def data(self) -> LeRobotData:
        """The `data` section under which it is served. LeRobot records neither the joints' names nor their rate."""
        state, actions = (
            [Joint(f"joint_{index}", unit="") for index in range(len(self.scales[key].centre))]
            for key in (STATE, ACTION)
        )
        keys = {slot: self.sent_as.get(key, key) for slot, (key, _) in self.cameras.items()}
        robot = Robot(
            name="lerobot",
            state=state,
            actions=actions,
            cameras=[Camera(key, slot) for slot, key in keys.items()],
            control_hz=_ASSUMED_FPS,
            state_keys=self.sent_as.get(STATE, STATE),
        )
        named = Cameras(**dict(zip(attrs.fields_dict(Cameras), map(keys.get, SLOTS), strict=True)))
        return LeRobotData(robot=robot, cameras=named, adapt_to_pi=False)

    @property
    def statistics(self) -> Statistics:
        """Statistics whose z-scores are its normalisation."""
        values = {
            name: Stats(self.scales[key].centre, np.maximum(self.scales[key].width - _OUR_EPSILON, 0))
            for name, key in (("state", STATE), ("actions", ACTION))
        }
        return Statistics(values, norm_stats.to_bytes(values), self.path / f"{_BEFORE}.json")


def _scales(path: Path, step: Mapping[str, Any] | None, features: Mapping[str, Any]) -> dict[str, Scale]:
    """What a processor does to each feature. Like LeRobot, it leaves alone one for which it has no statistics."""
    file = TensorFile(path / Path(step["state_file"]).name) if step and "state_file" in step else None
    stats = {name: file.read(name).astype(np.float64).ravel() for name in file.tensors} if file else {}
    config, found = step["config"] if step else {}, {}
    only = config.get("normalize_observation_keys") or features
    for key, feature in features.items():
        mode, size = config.get("norm_map", {}).get(feature["type"], "IDENTITY"), feature["shape"][0]
        is_scaled = (key == ACTION or key in only) and any(name.rpartition(".")[0] == key for name in stats)
        if mode == "IDENTITY" or not is_scaled:
            found[key] = Scale(np.zeros(size), np.ones(size))
        elif mode == "MEAN_STD":
            found[key] = Scale(stats[f"{key}.mean"], stats[f"{key}.std"])
        else:
            low, high = (stats[f"{key}.{name}"] for name in _BOUNDS[mode])
            found[key] = Scale((low + high) / 2, (high - low) / 2)
    return found


def obstacles(data: Any) -> Iterator[str]:
    """What a config's `data` section does to a robot's numbers that LeRobot's processors could not."""
    yield from (_STEPS[type(step)] for step in action_space(data).steps)
    if any(getattr(data, field, ()) for field in ("state_joints", "action_joints", "joints_by_name")):
        yield "joints that are picked or reordered from the recorded ones"
    if any(len(getattr(data, field, ())) > 1 for field in ("state_keys", "action_sequence_keys")):
        yield "a state or an action that is joined from several columns"


def camera_key(data: Any, slot: str) -> str:
    """LeRobot's key for a camera: the recording's column if that is known, and else from the robot's key."""
    recorded = data.cameras.by_slot() if isinstance(data, LeRobotData) else {}
    key = recorded.get(slot) or next(camera.key for camera in data.robot.cameras if camera.slot == slot)
    return key if key.startswith("observation.images.") else f"observation.images.{key.rpartition('/')[2]}"


def files(
    settings: Mapping[str, Any], cameras: Mapping[str, Sequence[int]], scales: Mapping[str, Scale]
) -> dict[str, bytes]:
    """The files of a folder, by name. `cameras` and `scales` go by LeRobot's keys."""
    outputs = {ACTION: {"type": "ACTION", "shape": [len(scales[ACTION].centre)]}}
    inputs = {STATE: {"type": "STATE", "shape": [len(scales[STATE].centre)]}}
    inputs |= {key: {"type": "VISUAL", "shape": [3, *size]} for key, size in cameras.items()}
    modes = dict.fromkeys(("VISUAL", "STATE", "ACTION"), "MEAN_STD")
    stats = {
        f"{key}.{name}": array.astype(np.float32).reshape((3, 1, 1) if key in cameras else -1)
        for key, scale in scales.items()
        for name, array in zip(("mean", "std"), scale, strict=True)
    }

    def step(name: str, **config: Any) -> dict[str, Any]:
        return {"registry_name": f"{name}_processor", "config": config}

    device = step("device", device="cpu", float_dtype=None)
    normalize = step("normalizer", eps=1e-8, features=inputs | outputs, norm_map=modes)
    restore = step("unnormalizer", eps=1e-8, features=outputs, norm_map=modes)
    chains = {
        _BEFORE: [step("rename_observations", rename_map={}), step("to_batch"), device, normalize],
        _AFTER: [restore, device],
    }
    written = {}
    for name, own in ((_BEFORE, normalize), (_AFTER, restore)):
        own["state_file"] = f"{name}_step_{chains[name].index(own)}_{own['registry_name']}.safetensors"
        written[own["state_file"]] = safetensors.numpy.save(stats)
    described: dict[str, Any] = {f"{name}.json": {"name": name, "steps": steps} for name, steps in chains.items()}
    described[CONFIG] = {
        **settings,
        "input_features": inputs,
        "output_features": outputs,
        "normalization_mapping": modes,
    }
    return written | {name: json.dumps(content, indent=2).encode() for name, content in described.items()}
