"""The recording to train on, and how it reaches the model."""

from typing import Literal

import attrs

from registry.schema.fields import ALL_POSITIVE, FRACTION, NOT_EMPTY, PINS, RELATIVE_PATH, operational, setting, tag
from robots.spec import SLOTS, Robot, Slot

BUILTIN = "builtin:"
GENERATED = f"{BUILTIN}generated"


@attrs.frozen(kw_only=True)
class Assets:
    """Where the normalisation statistics are: <assets_dir>/<asset_id>/norm_stats.json."""

    assets_dir: str | None = setting(
        None,
        "Borrow statistics from this path, gs:// URL or Hub id. None stands for the starting weights' assets.",
        NOT_EMPTY,
    )
    asset_id: str | None = setting(
        None, "Name of the statistics. None takes the robot's if borrowed, or the dataset's.", RELATIVE_PATH
    )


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
    extra_repo_ids: tuple[str, ...] = setting((), "Further datasets of the same robot to mix in.")
    weights: tuple[float, ...] = setting(
        (), "Share of the samples for repo_id and each of extra_repo_ids. Empty goes by their frames.", ALL_POSITIVE
    )
    episodes: tuple[int, ...] = setting((), "The episodes of repo_id to use. Empty uses all.")
    exclude_episodes: tuple[int, ...] = setting((), "Episodes of repo_id to leave out.")
    revision: str | None = setting(None, "Hub revision of repo_id. None takes the newest format's tag.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that repo_id must have: FILE:HEX, or the HEX alone.", PINS)
    robot: Robot | None = setting(None, "The robot, by its name in the catalog. None reads it from the dataset.")
    cameras: Cameras = setting(Cameras(), "Which camera feeds which input.")
    state_keys: tuple[str, ...] = setting((), "Columns that are joined into the state. Empty finds the usual one.")
    action_sequence_keys: tuple[str, ...] = setting(
        (), "Columns that are joined into the action. Empty finds the usual one."
    )
    state_joints: tuple[str, ...] = setting((), "The recorded values that are the state, by name or position.")
    action_joints: tuple[str, ...] = setting((), "The recorded values that are the action, by name or position.")
    joints_by_name: bool = setting(False, "Match the robot's joints by name even where the width fits.")
    prompt_from_task: bool = setting(True, "Prefer each frame's task to default_prompt.")
    default_prompt: str | None = setting(None, "The prompt where there is no other.")
    use_delta_joint_actions: bool = setting(
        False,
        "Predict actions relative to the current state; grippers stay absolute. Also --data.extra-delta-transform.",
    )
    adapt_to_pi: bool = setting(True, "Convert joint signs and grippers to the conventions of pi0's pre-training.")
    transforms: tuple[str, ...] = setting((), "Your own transforms, by registered name. They run first, in order.")
    val_fraction: float = setting(0.0, "Share of the episodes that is held out for val_loss.", FRACTION)
    statistics: Literal["auto", "borrowed", "fresh"] = setting(
        "auto", "Borrow pre-training statistics, or compute fresh ones. auto borrows if assets.assets_dir is set."
    )
    assets: Assets = setting(Assets(), "Where the normalisation statistics are.")
