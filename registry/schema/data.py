"""The recording to train on, and how it reaches the model."""

from typing import Literal

import attrs

from registry.schema.fields import FRACTION, NOT_EMPTY, RELATIVE_PATH, setting, tag
from robots.spec import SLOTS, Robot, Slot

BUILTIN = "builtin:"
GENERATED = f"{BUILTIN}generated"


@attrs.frozen(kw_only=True)
class Assets:
    """Where the normalisation statistics are: <assets_dir>/<asset_id>/norm_stats.json."""

    assets_dir: str | None = setting(
        None,
        "Borrow statistics from this path, gs:// URL or Hub id. None computes them, under assets_base_dir.",
        NOT_EMPTY,
    )
    asset_id: str | None = setting(None, "Name of the statistics. None takes the dataset's.", RELATIVE_PATH)


@attrs.frozen(kw_only=True)
class Cameras:
    """The dataset's camera for each input of the model. With all three None, they are matched by name."""

    base: str | None = setting(None, "Camera that shows the scene.", NOT_EMPTY)
    left_wrist: str | None = setting(None, "Camera on the left, or only, wrist.", NOT_EMPTY)
    right_wrist: str | None = setting(None, "Camera on the right wrist.", NOT_EMPTY)

    def by_slot(self) -> dict[Slot, str]:
        return {slot: key for slot, key in zip(SLOTS, attrs.astuple(self), strict=True) if key is not None}


@attrs.frozen(kw_only=True)
class LeRobotData:
    """A LeRobot dataset, in format v2.0, v2.1 or v3.0."""

    type: Literal["lerobot"] = tag("lerobot")
    repo_id: str | None = setting(
        None,
        f"A path, an id under HF_LEROBOT_HOME or on the Hub, {GENERATED}, or {BUILTIN}<simulator>.",
        NOT_EMPTY,
    )
    revision: str | None = setting(None, "Hub revision to download. None takes the newest format's tag.", NOT_EMPTY)
    robot: Robot | None = setting(None, "The robot, by its name in the catalog. None reads it from the dataset.")
    cameras: Cameras = setting(Cameras(), "Which camera feeds which input.")
    state_keys: tuple[str, ...] = setting((), "Columns that are joined into the state. Empty finds the usual one.")
    action_sequence_keys: tuple[str, ...] = setting(
        (), "Columns that are joined into the action. Empty finds the usual one."
    )
    prompt_from_task: bool = setting(True, "Prefer each frame's task to default_prompt.")
    default_prompt: str | None = setting(None, "The prompt where there is no other.")
    use_delta_joint_actions: bool = setting(
        False,
        "Predict actions relative to the current state; grippers stay absolute. Also --data.extra-delta-transform.",
    )
    adapt_to_pi: bool = setting(True, "Convert joint signs and grippers to the conventions of pi0's pre-training.")
    transforms: tuple[str, ...] = setting((), "Your own transforms, by registered name. They run first, in order.")
    val_fraction: float = setting(0.0, "Share of the episodes that is held out for val_loss.", FRACTION)
    assets: Assets = setting(Assets(), "The normalisation statistics.")
