"""Recordings in the LeRobot format."""

from typing import Self

import attrs

from registry.schema.algorithms.interface import stand_in
from registry.schema.data.episodes import EpisodeData
from registry.schema.data.interface import BUILTIN
from registry.schema.fields import NOT_EMPTY, PINS, POSITIVE, at_most, operational, setting
from registry.schema.kinds import kind
from robots.spec import SLOTS, Slot

GENERATED = f"{BUILTIN}generated"
TINY_EXPERT_EPISODES = 40


def records_expert(repo_id: object) -> bool:
    """Whether `repo_id` stands for the episodes of a simulator's scripted expert."""
    return isinstance(repo_id, str) and repo_id.startswith(BUILTIN) and repo_id != GENERATED


@attrs.frozen(kw_only=True)
class Cameras:
    """The dataset's camera for each input of the model. With all three None, they are matched by name."""

    base: str | None = setting(None, "Camera that shows the scene.", NOT_EMPTY)
    left_wrist: str | None = setting(None, "Camera on the left, or only, wrist.", NOT_EMPTY)
    right_wrist: str | None = setting(None, "Camera on the right wrist.", NOT_EMPTY)

    def by_slot(self) -> dict[Slot, str]:
        return {slot: key for slot, key in zip(SLOTS, attrs.astuple(self), strict=True) if key is not None}


@kind("lerobot")
class LeRobotData(EpisodeData):
    """A LeRobot dataset, in format v2.0, v2.1 or v3.0."""

    implementation = "trainers.data.sources.lerobot:LeRobotSource"

    repo_id: str | None = setting(
        None,
        f"A path, an id under HF_LEROBOT_HOME or on the Hub, {GENERATED}, or {BUILTIN}<simulator>.",
        NOT_EMPTY,
    )
    revision: str | None = setting(None, "Hub revision of repo_id. None takes the newest format's tag.", NOT_EMPTY)
    sha256: tuple[str, ...] = operational((), "Digests that repo_id must have: FILE:HEX, or the HEX alone.", PINS)
    cameras: Cameras = setting(Cameras(), "Which camera feeds which input.")
    state_keys: tuple[str, ...] = setting((), "Columns that are joined into the state. Empty finds the usual one.")
    action_sequence_keys: tuple[str, ...] = setting(
        (), "Columns that are joined into the action. Empty finds the usual one."
    )
    state_joints: tuple[str, ...] = setting((), "The recorded values that are the state, by name or position.")
    action_joints: tuple[str, ...] = setting((), "The recorded values that are the action, by name or position.")
    joints_by_name: bool = setting(False, "Follow the joints' names even where they are known to be mislabelled.")
    expert_episodes: int | None = setting(
        None, f"Episodes that {BUILTIN}<simulator> records. None is 6000.", POSITIVE, at_most(1_000_000)
    )

    @property
    def chosen_slots(self) -> tuple[str, ...]:
        return tuple(self.cameras.by_slot())

    def for_another(self, repo_id: str | None) -> Self:
        return attrs.evolve(super().for_another(repo_id), revision=None, sha256=())

    def as_begun(self, earlier: Self) -> Self:
        cameras = self.cameras if self.chosen_slots else earlier.cameras
        by_name = self.joints_by_name or earlier.joints_by_name
        return attrs.evolve(super().as_begun(earlier), cameras=cameras, joints_by_name=by_name)

    def tiny(self) -> Self:
        """These settings for `--tiny`: a generated dataset in the entry's schema, unless the entry's is built in."""
        small = attrs.evolve(super().tiny(), val_fraction=self.val_fraction or 0.2 * self.holds_out)
        if records_expert(self.repo_id):
            light = BUILTIN + stand_in(str(self.repo_id).removeprefix(BUILTIN))
            return attrs.evolve(small.for_another(light), expert_episodes=TINY_EXPERT_EPISODES)
        return small.for_another(GENERATED)
