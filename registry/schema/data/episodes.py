"""The settings that all recordings of a robot share, whatever their format."""

from typing import Any, Literal, Self

import attrs

from registry.schema.data.interface import SPLIT_SEED, DataConfig
from registry.schema.data.transforms import Choice, check
from registry.schema.fields import (
    ALL_POSITIVE,
    FRACTION,
    NOT_EMPTY,
    RELATIVE_PATH,
    FieldError,
    Rule,
    operational,
    setting,
)
from registry.schema.kinds import section
from robots.spec import Robot

PoseRotation = Literal["quaternion_wxyz", "quaternion_xyzw", "axis_angle", "6d_rows", "6d_columns"]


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


@section
class EpisodeData(DataConfig):
    """The base of the kinds of data that are recorded episodes of a robot.

    Its source opens the one recording that `repo_id` names. Mixing, choosing episodes, prompts, transforms,
    statistics and the validation split are done by trainbook.
    """

    gives = "episodes"

    repo_id: str | None = setting(None, "Where the recording is.", NOT_EMPTY)
    extra_repo_ids: tuple[str, ...] = setting((), "Further datasets of the same robot to mix in.")
    weights: tuple[float, ...] = setting(
        (), "Share of the samples for repo_id and each of extra_repo_ids. Empty goes by their frames.", ALL_POSITIVE
    )
    episodes: tuple[int, ...] = setting((), "The episodes of repo_id to use. Empty uses all.")
    exclude_episodes: tuple[int, ...] = setting((), "Episodes of repo_id to leave out.")
    robot: Robot | None = setting(None, "The robot, by its name in the catalog. None reads it from the dataset.")
    prompt_from_task: bool = setting(True, "Prefer each frame's task to default_prompt.")
    default_prompt: str | None = setting(None, "The prompt where there is no other.")
    use_delta_joint_actions: bool = setting(
        False,
        "Predict actions relative to the current state; grippers stay absolute. Also --data.extra-delta-transform.",
    )
    delta_from: tuple[str, ...] | None = setting(
        None, "For each action, the state joint that a delta subtracts, or none. None pairs them by name."
    )
    relative_poses: tuple[str, ...] | None = setting(
        None,
        "Predict poses relative to the end effector. Name each arm by the action that is its x, or as ACTION:STATE.",
        NOT_EMPTY,
    )
    pose_rotation: PoseRotation | None = setting(None, "The form of the rotation that follows x, y and z in a pose.")
    adapt_to_pi: bool = setting(True, "Convert joint signs and grippers to the conventions of pi0's pre-training.")
    transforms: tuple[Choice, ...] = setting(
        (),
        "Your own transforms, which run first and in order. Their fields are flags: --data.transforms.NAME.FIELD.",
        Rule(check, "registered transforms"),
        hash=False,
    )
    val_fraction: float = setting(0.0, "Share of the episodes that is held out for validation.", FRACTION)
    split_seed: int | None = setting(*SPLIT_SEED)
    val_episodes: tuple[int, ...] | None = setting(
        None, "The episodes of repo_id that are held out, in place of its val_fraction.", NOT_EMPTY
    )
    max_damaged_fraction: float = operational(
        0.05, "Frames whose pictures do not decode are skipped. The run fails past this share of all frames.", FRACTION
    )
    statistics: Literal["auto", "borrowed", "fresh"] = setting(
        "auto", "Borrow pre-training statistics, or compute fresh ones. auto borrows if assets.assets_dir is set."
    )
    assets: Assets = setting(Assets(), "Where the normalisation statistics are.")

    def __attrs_post_init__(self) -> None:
        if bool(self.relative_poses) != bool(self.pose_rotation):
            raise FieldError("relative_poses", "and pose_rotation go together. Pass both.")
        if self.relative_poses and self.use_delta_joint_actions:
            raise FieldError("relative_poses", "replaces deltas. Pass --data.no-use-delta-joint-actions.")

    @property
    def own_transforms(self) -> tuple[Any, ...]:
        return self.transforms

    @property
    def holds_out(self) -> bool:
        """Whether some episodes are kept for validation."""
        return bool(self.val_fraction or self.val_episodes)

    @property
    def chosen_slots(self) -> tuple[str, ...]:
        """The camera slots that these settings fill. Empty where that is left to the recording."""
        return ()

    @property
    def recordings(self) -> list[Self]:
        """The settings of each recording of the mixture, on its own."""
        return [attrs.evolve(self, extra_repo_ids=(), weights=()), *map(self.for_another, self.extra_repo_ids)]

    def for_another(self, repo_id: str | None) -> Self:
        """These settings for another recording on its own, without those that concern only `self.repo_id`."""
        alone = attrs.evolve(self, repo_id=repo_id, extra_repo_ids=(), weights=())
        return attrs.evolve(alone, episodes=(), exclude_episodes=(), val_episodes=None)

    def as_begun(self, earlier: Self) -> Self:
        """These settings for a resumed run: what they leave to the recording is as the run has found it, `earlier`."""
        return attrs.evolve(self, robot=self.robot or earlier.robot)

    def tiny(self) -> Self:
        """These settings for `--tiny`: with statistics of their own, as borrowed ones may need a download."""
        return attrs.evolve(self, statistics="auto", assets=Assets())
