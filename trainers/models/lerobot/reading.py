"""Reads a LeRobot policy's features, processors and statistics."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from registry.schema import Cameras, LeRobotData
from robots import SLOTS, Camera, Joint, Robot, deltas, norm_stats
from robots.errors import UserError
from robots.files import read_json
from robots.norm_stats.files import Stats
from trainers.checkpoint.folder import CONFIG
from trainers.checkpoint.tensor_file import TensorFile
from trainers.data.statistics import Statistics

STATE, ACTION = "observation.state", "action"
BEFORE, AFTER = "policy_preprocessor", "policy_postprocessor"
RENAME, RELATIVE, NORMALIZE = "rename_observations_processor", "relative_actions_processor", "normalizer_processor"
NEW_LINE, WRITE_STATE = "pi0_new_line_processor", "pi05_prepare_state_tokenizer_processor_step"
TOKENIZE, RESTORE, ABSOLUTE = "tokenizer_processor", "unnormalizer_processor", "absolute_actions_processor"
BATCH, DEVICE = "to_batch_processor", "device_processor"

_OLD_NAMES = {"delta_actions_processor": RELATIVE}
_ORDER = (RELATIVE, NORMALIZE, WRITE_STATE, RESTORE, ABSOLUTE)  # of the steps that touch the robot's numbers
_BOUNDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
_OUR_EPSILON = 1e-6
_ASSUMED_FPS = 30.0

Steps = Mapping[str, Mapping[str, Any]]
"""The steps of both processors in their order, by name."""


class Scale(NamedTuple):
    """Any of LeRobot's normalisations, as `(x - centre) / width`."""

    centre: np.ndarray
    width: np.ndarray


@attrs.frozen
class Folder:
    """A LeRobot policy's folder.

    Attributes:
        settings: Its `config.json`.
        cameras: For each slot, the camera's key and its height and width.
        scales: The normalisation of each feature.
        sent_as: For a feature that is renamed, the key under which a robot sends it.
    """

    path: Path
    settings: Mapping[str, Any]
    steps: Steps
    cameras: Mapping[str, tuple[str, tuple[int, int]]]
    scales: Mapping[str, Scale]
    sent_as: Mapping[str, str]

    @classmethod
    def read(cls, path: Path) -> "Folder":
        if not has_processors(path):
            raise UserError(
                f"{path} has no {BEFORE}.json and {AFTER}.json. Copy the whole folder, or if LeRobot 0.3 wrote it, "
                "run LeRobot's migrate_policy_normalization on it."
            )
        try:
            return cls._read(path)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"The JSON files in {path} are not LeRobot's: {error!r}. Copy them again.") from error

    @classmethod
    def _read(cls, path: Path) -> "Folder":
        settings, steps = read_json(path / CONFIG), steps_in(path)
        inputs = {key: own for key, own in settings["input_features"].items() if ".empty_camera_" not in key}
        outputs = settings["output_features"]
        pictures = {key: tuple(own["shape"][1:]) for key, own in inputs.items() if own["type"] == "VISUAL"}
        if (inputs.keys() - pictures.keys(), list(outputs)) != ({STATE}, [ACTION]):
            raise UserError(f"{path} reads {', '.join(inputs)}. trainbook can give a policy {STATE} and pictures only.")
        if unknown := [name for name in steps if name not in (*_ORDER, RENAME, BATCH, DEVICE, NEW_LINE, TOKENIZE)]:
            raise UserError(
                f"{path} has the processor {unknown[0]}, which trainbook cannot run. Serve it with LeRobot."
            )
        is_one_sided = bool(config_of(steps, RELATIVE).get("enabled")) != bool(
            config_of(steps, ABSOLUTE).get("enabled")
        )
        if is_one_sided or (order := [name for name in steps if name in _ORDER]) != sorted(order, key=_ORDER.index):
            raise UserError(f"The processors of {path} are not in LeRobot's own arrangement. Serve it with LeRobot.")
        scales = _scales(path, steps.get(NORMALIZE), inputs) | _scales(path, steps.get(RESTORE), outputs)
        slots = [*SLOTS, *(f"camera_{number}" for number in range(len(SLOTS), len(pictures)))]
        sent_as = {new: old for old, new in config_of(steps, RENAME).get("rename_map", {}).items()}
        return cls(path, settings, steps, dict(zip(slots, pictures.items(), strict=False)), scales, sent_as)

    def data(self, optional: Collection[str] = ()) -> LeRobotData:
        """The `data` section under which it is served. LeRobot records neither the joints' names nor their rate.

        Args:
            optional: The slots whose pictures a request may lack.
        """
        state, actions = (
            [Joint(f"joint_{index}", unit="") for index in range(len(self.scales[key].centre))]
            for key in (STATE, ACTION)
        )
        keys = {slot: self.sent_as.get(key, key) for slot, (key, _) in self.cameras.items()}
        robot = Robot(
            name="lerobot",
            state=state,
            actions=actions,
            cameras=[Camera(key, slot, required=slot not in optional) for slot, key in keys.items()],
            control_hz=_ASSUMED_FPS,
            state_keys=self.sent_as.get(STATE, STATE),
        )
        named = Cameras(**dict(zip(attrs.fields_dict(Cameras), map(keys.get, SLOTS), strict=True)))
        pairs = delta_from(config_of(self.steps, RELATIVE), len(actions))
        return LeRobotData(
            robot=robot, cameras=named, adapt_to_pi=False, use_delta_joint_actions=bool(pairs), delta_from=pairs
        )

    @property
    def statistics(self) -> Statistics:
        """Statistics whose z-scores, and whose quantiles too, give its normalisation."""

        def stats(centre: np.ndarray, width: np.ndarray) -> Stats:
            low, span = centre - width, np.maximum(2 * width - _OUR_EPSILON, 0)
            return Stats(centre, np.maximum(width - _OUR_EPSILON, 0), low, low + span)

        values = {"state": stats(*self.scales[STATE]), "actions": stats(*self.scales[ACTION])}
        return Statistics(values, norm_stats.to_bytes(values), self.path / f"{BEFORE}.json")

    def unlike(self, fixed: Mapping[str, Any]) -> list[str]:
        """Those of its settings that differ from the `fixed` ones."""
        return [f"{name}={self.settings[name]!r}" for name, own in fixed.items() if self.settings.get(name, own) != own]


def has_processors(path: Path) -> bool:
    return all((path / f"{name}.json").is_file() for name in (BEFORE, AFTER))


def has_statistics(path: Path) -> bool:
    return has_processors(path) and any(path.glob(f"{BEFORE}_step_*.safetensors"))


def steps_in(path: Path) -> Steps:
    files = filter(Path.is_file, (path / f"{name}.json" for name in (BEFORE, AFTER)))
    named = ((step.get("registry_name") or step["class"], step) for file in files for step in read_json(file)["steps"])
    return {_OLD_NAMES.get(name, name): step for name, step in named}


def config_of(steps: Steps, name: str) -> Mapping[str, Any]:
    return steps.get(name, {}).get("config") or {}


def delta_from(relative: Mapping[str, Any], width: int) -> tuple[str, ...] | None:
    """The value of `data.delta_from` for the config of LeRobot's relative step. None if that is off."""
    names: Sequence[str] = relative.get("action_names") or ()
    words = [word.lower() for word in relative.get("exclude_joints") or () if word]
    absolute = [index for index, name in enumerate(names) if any(word in name.lower() for word in words)]
    pairs = tuple(deltas.ABSOLUTE if index in absolute else str(index) for index in range(width))
    return pairs if relative.get("enabled") else None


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
            width = np.maximum((high - low) / 2, _OUR_EPSILON)  # a joint that never moves is -1
            found[key] = Scale(low + width, width)
    return found
