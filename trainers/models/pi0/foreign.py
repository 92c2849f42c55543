"""What is known of how another tool has trained a checkpoint, beyond the shapes of its weights."""

import logging
from typing import Any

import registry
from registry.overrides import as_flags
from registry.schema import Pi0FASTConfig, RobotConfig, for_robots
from robots.errors import UserError
from robots.files import read_json
from trainers.checkpoint.folder import CONFIG, Checkpoint

log = logging.getLogger(__name__)

KEY = "trained_as"
"""The key of `sizes.json` that holds such values by dotted path. A conversion writes it."""

# openpi released this one before its config went over to quantiles, under which the arm only spins.
_RELEASED = {"pi0_fast_libero": {"model.normalization": "z_score"}}
_LEROBOT_MODES = {"MEAN_STD": "z_score", "QUANTILES": "quantile"}


def as_trained(checkpoint: Checkpoint, config: RobotConfig) -> RobotConfig:
    """The config under which the checkpoint acts as it was trained to. It is refused if it contradicts the checkpoint.

    A released checkpoint decides its normalisation, unless the config names one.
    """
    if checkpoint.origin:
        return config
    known, model = trained_as(checkpoint), config.model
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
    now = registry.flatten(config) | {"model.normalization": model.normalization or model.usual_normalization}
    if differing := {path: value for path, value in known.items() if now.get(path) != value}:
        raise UserError(
            f"{checkpoint.folder} was trained with another normalisation, chunk or input than {config.name} has, and "
            f"would give wrong actions. Pass {as_flags(differing)}."
        )
    return config


def trained_as(checkpoint: Checkpoint) -> dict[str, Any]:
    """The values, by dotted path, that a checkpoint of another tool is known to have been trained with."""
    if checkpoint.origin:
        return {}
    try:
        if (stated := _read(checkpoint, "sizes.json").get(KEY)) is not None:
            return dict(stated)
        return _RELEASED.get(checkpoint.folder.name) or _of_lerobot(checkpoint)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The JSON files in {checkpoint.folder} are not LeRobot's: {error!r}. Copy them again."
        ) from error


def _of_lerobot(checkpoint: Checkpoint) -> dict[str, Any]:
    """The values of a LeRobot policy. Where it has processors, they decide what happens to the data."""
    if (theirs := _read(checkpoint, CONFIG)).get("type") not in ("pi0", "pi05"):
        return {}
    steps = {
        step.get("registry_name"): step.get("config") or {}
        for step in _read(checkpoint, "policy_preprocessor.json").get("steps", ())
    }
    values = {"model.action_horizon": theirs["chunk_size"]} if "chunk_size" in theirs else {}
    if theirs["type"] == "pi05":
        values["model.discrete_state_input"] = "pi05_prepare_state_tokenizer_processor_step" in steps or not steps
    relative = steps.get("relative_actions_processor") or steps.get("delta_actions_processor") or {}
    values["data.use_delta_joint_actions"] = bool(relative.get("enabled", theirs.get("use_relative_actions")))

    mapping = steps.get("normalizer_processor", {}).get("norm_map") or theirs.get("normalization_mapping") or {}
    mode, *others = sorted({mapping[key] for key in ("STATE", "ACTION") if key in mapping}) or [None]
    if mode in _LEROBOT_MODES and not others:
        values["model.normalization"] = _LEROBOT_MODES[mode]
    elif mode:
        log.warning(
            "%s was trained with the normalisation %s, which trainbook lacks. Its actions are right only if the "
            "statistics that you pass give the same scale.",
            *(checkpoint.folder, " and ".join([mode, *others])),
        )
    return values


def _read(checkpoint: Checkpoint, name: str) -> Any:
    return read_json(checkpoint.folder / name) if (checkpoint.folder / name).is_file() else {}
