"""What is known of how another tool has trained a checkpoint, beyond the shapes of its weights."""

import logging
from typing import Any

import numpy as np

import registry
from registry.overrides import as_flags
from registry.schema import Pi0Config, Pi0FASTConfig, RobotConfig, TrainConfig, for_robots
from robots import SLOTS, deltas
from robots.errors import UserError, abridged
from robots.files import read_json
from trainers.checkpoint.folder import CONFIG, Checkpoint
from trainers.models.lerobot import reading

log = logging.getLogger(__name__)

KEY = "trained_as"
"""The key of `sizes.json` that holds such values by dotted path. A conversion writes it."""

PALIGEMMA = "google/paligemma-3b-pt-224"

_ENTRY = "lerobot_pi"
# openpi released this one before its config went over to quantiles, under which the arm only spins.
_RELEASED = {"pi0_fast_libero": {"model.normalization": "z_score"}}
_LEROBOT_MODES = {"MEAN_STD": "z_score", "QUANTILES": "quantile"}
_FIXED = {
    "n_obs_steps": 1,
    "num_inference_steps": 10,
    "min_period": 0.004,
    "max_period": 4,
    "use_visual_memory": False,
    "use_proprioceptive_memory": False,
}


def entry_in(checkpoint: Checkpoint) -> TrainConfig | None:
    """The config under which LeRobot's folder gives LeRobot's actions. None if it is no such folder."""
    if not reading.has_processors(checkpoint.folder):
        return None
    folder = reading.Folder.read(checkpoint.folder)
    settings, steps, tokenize = folder.settings, folder.steps, reading.config_of(folder.steps, reading.TOKENIZE)
    side, *others = settings.get("image_resolution", (224, 224))
    own = {
        f"more than {len(SLOTS)} cameras": len(folder.cameras) > len(SLOTS),
        "pictures that are not square": others != [side],
        "normalised pictures": any(np.any(folder.scales[key].width != 1) for key, _ in folder.cameras.values()),
        "another way to write its prompt": not tokenize
        or (reading.NEW_LINE in steps) == (reading.WRITE_STATE in steps),
    }
    if unlike := [*folder.unlike(_FIXED), *(text for text, holds in own.items() if holds)]:
        raise UserError(f"{folder.path} has {abridged(unlike)}, which trainbook's pi0 lacks. Serve it with LeRobot.")
    values = {
        "model.dtype": str(settings.get("dtype") or "float32").removeprefix("torch."),
        "model.action_dim": settings.get("max_action_dim", 32),
        "model.image_size": side,
        "model.max_token_len": tokenize.get("max_length", 512),
        "model.max_delay": settings.get("rtc_training_max_delay") or None,
    }
    if checkpoint.tokenizer is None and tokenize.get("tokenizer_name") != PALIGEMMA:
        values["model.tokenizer"] = tokenize.get("tokenizer_name")
    # A renaming shows which of the base model's cameras the robot has.
    renamed = [slot for slot, (key, _) in folder.cameras.items() if key in folder.sent_as]
    data = folder.data(optional=folder.cameras.keys() - renamed if renamed else ())
    entry = TrainConfig(name=_ENTRY, model=Pi0Config(pi05=settings.get("type") == "pi05"), data=data)
    known = {path: value for path, value in trained_as(checkpoint).items() if path.startswith("model.")}
    return registry.with_values(entry, values | known)


def as_trained(checkpoint: Checkpoint, config: RobotConfig) -> RobotConfig:
    """The config under which the checkpoint acts as it was trained to. It is refused if it contradicts the checkpoint.

    The checkpoint decides pi0-FAST's normalisation and pi0's preparation, unless the config names them.
    """
    known, model = trained_as(checkpoint), config.model
    if checkpoint.origin and not known:
        return config
    if isinstance(model, Pi0FASTConfig) and model.normalization is None:
        if normalization := known.get("model.normalization"):
            log.info("%s was trained with %s normalisation, which is used.", checkpoint.folder, normalization)
            return for_robots(registry.with_values(config, {"model.normalization": normalization}))
        if config.data.robot and config.data.robot.name != "droid":
            log.warning(
                "%s does not record its normalisation, so quantiles are assumed. If openpi trained it before September "
                "2025, pass --model.normalization z_score.",
                checkpoint.folder,
            )
    preparation = known.pop("model.preparation", False)
    now = registry.flatten(config) | {"model.normalization": model.normalization or model.usual_normalization}
    if (pairs := known.pop("data.delta_from", None)) and (robot := config.data.robot):
        pairs = tuple(pairs[: len(robot.actions)])
        if deltas.stated(robot, pairs) != deltas.stated(robot, config.data.delta_from):
            known["data.delta_from"] = pairs
    if differing := {path: value for path, value in known.items() if now.get(path) != value}:
        raise UserError(
            f"{checkpoint.folder} was trained with another normalisation, chunk or input than {config.name} has, and "
            f"would give wrong actions. Pass {as_flags(differing)}."
        )
    if preparation is False or not isinstance(model, Pi0Config) or model.preparation:
        return config
    if preparation is None:
        doubt = (
            f"{checkpoint.folder} does not show whether its prompts hold a padded state. If LeRobot 0.4.4 or older "
            "trained it, pass --model.preparation lerobot_0_4, and if 0.5.0 did, --model.preparation lerobot."
        )
        if config.name == _ENTRY:
            raise UserError(doubt)
        log.warning("%s", doubt)
    return for_robots(registry.with_values(config, {"model.preparation": preparation}))


def trained_as(checkpoint: Checkpoint) -> dict[str, Any]:
    """The values, by dotted path, that a checkpoint of another tool is known to have been trained with."""
    try:
        if (stated := _read(checkpoint, "sizes.json").get(KEY)) is not None or checkpoint.origin:
            return dict(stated or {})
        return dict(_RELEASED.get(checkpoint.folder.name) or _of_lerobot(checkpoint))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The JSON files in {checkpoint.folder} are not LeRobot's: {error!r}. Copy them again."
        ) from error


def _of_lerobot(checkpoint: Checkpoint) -> dict[str, Any]:
    """The values of a LeRobot policy. Where it has processors, they decide what happens to the data."""
    if (theirs := _read(checkpoint, CONFIG)).get("type") not in ("pi0", "pi05"):
        return {}
    steps = reading.steps_in(checkpoint.folder)
    values = {"model.action_horizon": theirs["chunk_size"]} if "chunk_size" in theirs else {}
    if theirs["type"] == "pi05":
        values["model.discrete_state_input"] = reading.WRITE_STATE in steps or not steps
    relative = reading.config_of(steps, reading.RELATIVE)
    values["data.use_delta_joint_actions"] = bool(relative.get("enabled", theirs.get("use_relative_actions")))

    mapping = reading.config_of(steps, reading.NORMALIZE).get("norm_map") or theirs.get("normalization_mapping") or {}
    mode, *others = sorted({mapping[key] for key in ("STATE", "ACTION") if key in mapping}) or [None]
    if mode in _LEROBOT_MODES and not others:
        values["model.normalization"] = _LEROBOT_MODES[mode]
    if reading.has_statistics(checkpoint.folder):  # so LeRobot has trained it, and not merely converted it
        # The relative step, even one that is off, came just after the state's padding went.
        is_in_doubt = reading.WRITE_STATE in steps and reading.RELATIVE not in steps
        values["model.preparation"] = None if is_in_doubt else "lerobot"
        values["data.delta_from"] = reading.delta_from(relative, theirs.get("max_action_dim", 32))
    elif mode and "model.normalization" not in values:
        log.warning(
            "%s was trained with the normalisation %s, which trainbook lacks. Its actions are right only if the "
            "statistics that you pass give the same scale.",
            *(checkpoint.folder, " and ".join([mode, *others])),
        )
    return values


def _read(checkpoint: Checkpoint, name: str) -> Any:
    return read_json(checkpoint.folder / name) if (checkpoint.folder / name).is_file() else {}
