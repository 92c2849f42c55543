"""A few inputs of the user's transforms, and their outputs. A checkpoint keeps them, to tell later if the code differs.

They show what a digest of the code cannot, such as another calibration file or another release of a library.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import registry
from registry import code
from registry.diff import Change
from registry.schema import RobotConfig, for_robots
from robots.datasets import Mixture
from robots.errors import UserError
from robots.randomness import generator
from robots.transforms import Sample
from trainers.data.chain import own_steps, training_prompt

_FRAMES = 3
_TOLERANCE, _GREY_LEVELS = 1e-5, 1.0  # for another machine's rounding

Probes = list[dict[str, Any]]
"""For each frame its `input`, and the `outputs` of each transform by name."""


def take(config: RobotConfig, data: Mixture | None) -> Probes:
    """Probe the transforms with recorded frames, or else with made-up ones. Outputs that do not repeat are left out."""
    probes = []
    for given in _inputs(config, data):
        first, second = _outputs(config, given), _outputs(config, given)
        outputs = {
            name: {key: value for key, value in own.items() if second.get(name, {}).get(key) == value}
            for name, own in first.items()
        }
        probes.append({"input": given, "outputs": outputs})
    return probes


def changes(origin: Mapping[str, Any] | None, config: RobotConfig) -> list[Change]:
    """How the transforms that `config` shares with a checkpoint's `origin` have changed since. Fields do not count."""
    recorded = (origin or {}).get("code", {})
    if not (origin and any(path in recorded for path, _ in _digests(config))):
        return []
    try:
        trained = registry.from_dict(origin["config"])
    except UserError:  # a field has gone, or another transform is not here
        return [Change(path, recorded[path], now) for path, now in _digests(config) if recorded.get(path, now) != now]
    used = dict(_digests(config))
    found = [Change(path, recorded[path], now) for path, now in _digests(trained) if recorded.get(path, now) != now]
    for probe in () if found else origin.get("transform_probes", ()):
        outputs = _outputs(for_robots(trained), probe["input"])
        for name, own in probe["outputs"].items():
            if wrong := [key for key, value in own.items() if not _agree(key, value, outputs.get(name, {}).get(key))]:
                change = Change(code.TRANSFORM + name, "its outputs", f"other {' and '.join(wrong)} for the same input")
                return [change] * (change.path in used)
    return [change for change in found if change.path in used]


def _digests(config: registry.TrainConfig) -> list[tuple[str, str]]:
    return [(path, found) for path, found in code.digests(config).items() if path.startswith(code.TRANSFORM)]


def _inputs(config: RobotConfig, data: Mixture | None) -> Iterator[dict[str, Any]]:
    robot, horizon = config.data.robot, config.model.action_horizon
    assert robot is not None
    if data is None:
        rng = generator(0, "probes")
        state, actions = rng.uniform(0.1, 0.9, len(robot.state)), rng.uniform(0.1, 0.9, (horizon, len(robot.actions)))
        sizes = {camera.slot: [224, 224] for camera in robot.cameras if camera.slot}
        yield {"state": state.tolist(), "actions": actions.tolist(), "prompt": "pick it up", "sizes": sizes}
        return
    dataset = data.datasets[0]
    sizes = {slot: list(dataset.picture(camera, 0).shape[:2]) for slot, camera in dataset.cameras.items()}
    for row in np.linspace(0, len(dataset) - 1, _FRAMES + 2).astype(int)[1:-1].tolist():
        state, actions = dataset.state[row].tolist(), dataset.action_chunks(row, horizon).tolist()
        prompt = training_prompt(config.data, dataset.task(row))
        yield {"state": state, "actions": actions, "prompt": prompt, "sizes": sizes}


def _outputs(config: RobotConfig, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What each transform makes of the sample, and what its inverse makes of that. A failure ends the list."""
    sample: Sample = {
        "state": np.array(given["state"]),
        "actions": np.array(given["actions"]),
        "prompt": given["prompt"],
        "image": {slot: _picture(*size) for slot, size in given["sizes"].items()},
        "image_mask": dict.fromkeys(given["sizes"], True),
    }
    outputs: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(UserError):
        for step in own_steps(config.data):
            sample = step.forward(sample)
            own = outputs[step.name] = {"state": sample["state"].tolist(), "actions": sample["actions"].tolist()}
            own |= {"prompt": str(sample["prompt"]), "pictures": [*map(_summary, sample["image"].values())]}
            own["inverse"] = step.inverse(sample)["actions"].tolist()
    return outputs


def _picture(height: int, width: int) -> np.ndarray:
    """Three gradients, on which any crop, flip or change of colour shows."""
    down, across = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    return np.stack([down, across, 255 - down * across / 255], axis=-1).astype(np.uint8)


def _summary(picture: np.ndarray) -> list[float]:
    """A picture's size, and the mean colour of each quarter."""
    quarters = (part for half in np.array_split(np.atleast_3d(picture), 2) for part in np.array_split(half, 2, axis=1))
    means = np.concatenate(
        [part.reshape(-1, part.shape[-1]).sum(axis=0) / max(1, part[..., 0].size) for part in quarters]
    )
    return [*(10.0 * side for side in np.shape(picture)[:2]), *means.tolist()]  # a pixel more is over the tolerance


def _agree(key: str, recorded: Any, now: Any) -> bool:
    if isinstance(recorded, str) or now is None or np.shape(recorded) != np.shape(now):
        return recorded == now
    scale = np.abs(recorded).max(initial=0)
    return np.allclose(now, recorded, rtol=_TOLERANCE, atol=_GREY_LEVELS if key == "pictures" else 1e-7 * scale)
