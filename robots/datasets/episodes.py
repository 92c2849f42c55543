"""A robot's recorded episodes, whatever format they are stored in."""

import abc
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from robots.errors import DataError
from robots.spec import Robot, Slot


class Episodes(abc.ABC):
    """One recording of a robot, in any format.

    It holds states and actions in memory, and a subclass reads a picture when that is asked for.

    Rows count from 0 over all episodes. The object is pickled for the data workers.

    Args:
        robot: The robot that was recorded. Each of its cameras that has a slot must have pictures.
        root: Where the recording is, for messages and for `provenance.json`.
        states: For each episode, an array [frames, state width].
        actions: For each episode, an array [frames, action width].
        tasks: Each episode's instruction, or an empty text.

    Attributes:
        cameras: For each slot, the name by which `picture` knows its camera.
        indices: The number of each episode, as `--data.episodes` and messages give it.
        episode_bounds: Episode e has the rows from `episode_bounds[e]` up to `episode_bounds[e + 1]`.
        state: The states of all rows, [rows, state width].
        actions: The actions of all rows, [rows, action width].
        tasks: The distinct instructions that rows have.
    """

    def __init__(
        self,
        robot: Robot,
        root: Path,
        states: Sequence[np.ndarray],
        actions: Sequence[np.ndarray],
        tasks: Sequence[str],
    ) -> None:
        if not len(states) == len(actions) == len(tasks) > 0:
            raise DataError(f"{root} needs one episode at least, and states, actions and a task for each.")
        for index, shapes in enumerate(zip(map(np.shape, states), map(np.shape, actions), strict=True)):
            frames = max((1, *shapes[0][:1]))
            if shapes != (wanted := ((frames, len(robot.state)), (frames, len(robot.actions)))):
                raise DataError(
                    f"Episode {index} of {root} has states and actions of the shapes {shapes}. For the robot "
                    f"{robot.name} they must be {wanted}."
                )
        self.robot, self.root = robot, Path(root).absolute()
        self.cameras: Mapping[Slot, str] = {camera.slot: camera.key for camera in robot.cameras if camera.slot}
        self.indices = list(range(len(states)))
        self.episode_bounds = np.cumsum([0, *map(len, states)])
        self.state, self.actions = np.concatenate(states), np.concatenate(actions)
        self.tasks = list(dict.fromkeys(map(str, tasks)))
        self._task_numbers = np.repeat([self.tasks.index(str(task)) for task in tasks], np.diff(self.episode_bounds))

    def __len__(self) -> int:
        return int(self.episode_bounds[-1])

    @abc.abstractmethod
    def picture(self, camera: str, row: int) -> np.ndarray:
        """The picture of a camera at a row, as uint8 [height, width, 3]. `camera` is a value of `cameras`."""

    def clip_identity(self, camera: str, episode: int) -> tuple | None:
        """Values that change when an episode's pictures do, such as a file's path and time.

        None turns the frame cache off.
        """
        return None

    def episode_of(self, rows: np.ndarray | int) -> np.ndarray:
        """The position of each row's episode."""
        return np.asarray(np.searchsorted(self.episode_bounds, rows, side="right") - 1)

    def locate(self, row: int) -> tuple[int, int]:
        """The position of the row's episode, and the row's frame number within the episode."""
        position = int(self.episode_of(row))
        return position, int(row - self.episode_bounds[position])

    def action_chunks(self, rows: np.ndarray | int, horizon: int) -> np.ndarray:
        """The next `horizon` actions from each row, [..., horizon, action width]. An episode's last one repeats."""
        last = self.episode_bounds[self.episode_of(rows) + 1] - 1
        return self.actions[np.minimum(np.asarray(rows)[..., None] + np.arange(horizon), last[..., None])]

    def task(self, row: int) -> str:
        """The instruction of a row, or an empty text."""
        return self.tasks[self._task_numbers[row]]

    def choose(self, wanted: Collection[int], excluded: Collection[int]) -> "Episodes":
        """The recording with only the `wanted` episodes, or all if none is named, less the `excluded` ones."""
        kept = np.isin(self.indices, list(chosen_indices(self.root, self.indices, wanted, excluded)))
        return self if kept.all() else _Chosen(self, kept)

    def check_finite(self) -> None:
        """Raises `DataError` if a state or an action is not a finite number."""
        for what, values, joints in (
            ("state", self.state, self.robot.state),
            ("action", self.actions, self.robot.actions),
        ):
            if len(bad := np.argwhere(~np.isfinite(values))):
                row, joint = bad[0]
                position, frame = self.locate(row)
                raise DataError(
                    f"The {what} {joints[joint].name!r} is {values[row, joint]} in episode {self.indices[position]}, "
                    f"frame {frame}, of {self.root} ({len(bad)} such values in all). Repair it, or pass "
                    "--data.exclude-episodes."
                )


class _Chosen(Episodes):
    """Some of a recording's episodes."""

    def __init__(self, whole: Episodes, kept: np.ndarray) -> None:
        lengths = np.diff(whole.episode_bounds)
        self._whole, self._rows, self._positions = whole, np.flatnonzero(kept.repeat(lengths)), np.flatnonzero(kept)
        self.robot, self.root, self.cameras = whole.robot, whole.root, whole.cameras
        self.indices = [whole.indices[position] for position in self._positions]
        self.episode_bounds = np.cumsum([0, *lengths[kept]])
        self.state, self.actions = whole.state[self._rows], whole.actions[self._rows]
        used, self._task_numbers = np.unique(whole._task_numbers[self._rows], return_inverse=True)
        self.tasks = [whole.tasks[number] for number in used]

    def picture(self, camera: str, row: int) -> np.ndarray:
        return self._whole.picture(camera, int(self._rows[row]))

    def clip_identity(self, camera: str, episode: int) -> tuple | None:
        return self._whole.clip_identity(camera, int(self._positions[episode]))


def chosen_indices(
    root: Path, present: Collection[int], wanted: Collection[int], excluded: Collection[int]
) -> set[int]:
    """The `wanted` episodes, or all if none is named, less the `excluded` ones. Each that is named must be present."""
    fix = "Correct --data.episodes or --data.exclude-episodes."
    if unknown := sorted({*wanted, *excluded} - set(present)):
        raise DataError(
            f"{root} has no episode {unknown[0]}; its {len(present)} run from {min(present)} to {max(present)}. {fix}"
        )
    if not (kept := set(wanted or present) - set(excluded)):
        raise DataError(f"No episode is left. {fix}")
    return kept
