"""A made-up dataset in a given layout, for trying a pipeline without a recording."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from robots.datasets.layout import Layout
from robots.datasets.writer import Recording, write_dataset
from robots.randomness import generator
from robots.spec import Camera, Joint, Robot

_JOINTS = (*(Joint(f"joint_{number}") for number in range(1, 6)), Joint("gripper", unit="fraction", kind="gripper"))
ANY_ARM = Robot(
    name="generated_arm",
    state=_JOINTS,
    actions=_JOINTS,
    cameras=(Camera("front", "base_0_rgb"), Camera("wrist", "left_wrist_0_rgb")),
    control_hz=30.0,
)

TASKS = ("pick up the bowl and put it on the plate", "open the top drawer", "push the red block to the left")


def generate_dataset(
    root: Path, layout: Layout, *, episodes: int = 10, frames: int = 24, image_size: int = 64, video: bool = False
) -> None:
    """Write a made-up LeRobot dataset at `root`.

    Joints swing smoothly, actions lead them by a frame, and each picture shows the state as coloured bars.
    """
    robot = layout.robot
    state_columns = _columns(layout.state_keys, len(robot.state))
    action_columns = _columns(layout.action_keys, len(robot.actions))

    def recordings() -> Iterator[Recording]:
        width = max(len(robot.state), len(robot.actions))
        for episode in range(episodes):
            rng = generator(0, "generated episode", episode)
            phase = rng.uniform(0.1, 0.3, width) * np.arange(frames + 1)[:, None] + rng.uniform(0, 2 * np.pi, width)
            path = 0.5 + 0.4 * np.sin(phase)
            numbers = {key: path[:-1, part] for key, part in state_columns.items()}
            numbers |= {key: path[1:, part] for key, part in action_columns.items()}
            pictures = {key: _bars(path[:-1], image_size, rng) for key in layout.cameras.values()}
            yield Recording(TASKS[episode % len(TASKS)], numbers, pictures)

    names = {key: [joint.name for joint in robot.state[part]] for key, part in state_columns.items()}
    names |= {key: [joint.name for joint in robot.actions[part]] for key, part in action_columns.items()}
    write_dataset(
        root, recordings(), fps=robot.control_hz, robot_type=robot.name, names=names, video=video, episodes_per_file=8
    )


def _columns(keys: Sequence[str], width: int) -> dict[str, slice]:
    """Split a vector of `width` values over the columns `keys`.

    Each after the first has one value, as a gripper has.
    """
    stops = range(width - len(keys) + 1, width + 1)
    return {
        key: slice(stop - 1 if index else 0, stop) for index, (key, stop) in enumerate(zip(keys, stops, strict=True))
    }


def _bars(levels: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    joint_of_column = np.arange(size) * levels.shape[1] // size
    filled = np.linspace(1, 0, size)[:, None] < levels[:, None, joint_of_column]
    colours = rng.integers(64, 256, (levels.shape[1], 3), np.uint8)
    return filled[..., None] * colours[joint_of_column]
