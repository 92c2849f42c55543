"""Plays a simulator's scripted expert, and writes its episodes as a LeRobot dataset."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from robots.datasets.writer import Clip, Recording, write_dataset
from robots.randomness import generator
from robots.sim.interface import Rules, Simulator
from robots.spec import Robot
from robots.suites import Suite
from robots.transforms import ReadRequest

_LARGEST_LOSSLESS = 128 * 128


@attrs.define(slots=False)
class Demonstrator:
    """Plays the expert's attempts by their number. Until its first call, it can be sent to another process.

    Each scene is played with every task, so that a policy cannot tell the task from the scene. Scenes come from a
    random stream of their own: those of an evaluation are unseen.
    """

    kind: type[Simulator]
    suite: Suite
    seed: int
    keeps_failures: bool

    def __call__(self, attempt: int) -> Recording | None:
        """The episode, or None if it does not end as a success."""
        simulator, robot, (scene, task) = self._simulator, self.suite.robot, divmod(attempt, self.suite.num_tasks)
        read = ReadRequest(robot, [camera.slot for camera in robot.cameras if camera.slot])
        simulator.reset(task, generator(self.seed, "expert scene", scene))
        seen, actions, ending = [], [], None
        while ending is None or len(actions) < simulator.expert_steps:
            sample = read.forward(simulator.observe())
            shown = {slot: picture.copy() for slot, picture in sample["image"].items() if sample["image_mask"][slot]}
            seen.append({**sample, "image": shown})
            actions.append(np.array(simulator.expert_action()))
            ending = simulator.step(actions[-1].copy()).ending
        if ending != "success" and not self.keeps_failures:
            return None
        numbers = {"observation.state": np.stack([sample["state"] for sample in seen]), "action": np.stack(actions)}
        pictures = {
            f"observation.images.{camera.key.removeprefix('images/')}": np.stack(
                [sample["image"][camera.slot] for sample in seen]
            )
            for camera in robot.cameras
            if camera.slot in seen[0]["image"]
        }
        sizes = np.array([frames.shape[1:3] for frames in pictures.values()]).reshape(-1, 2)
        as_video = (sizes.prod(axis=1) > _LARGEST_LOSSLESS).any() and not (sizes % 2).any()  # H.264 wants even sides
        clips = {key: Clip.of(frames, robot.control_hz) for key, frames in pictures.items() if as_video}
        return Recording(seen[0].get("prompt") or simulator.instructions[task], numbers, clips or pictures)

    @functools.cached_property
    def _simulator(self) -> Simulator:
        return self.kind(self.suite, Rules())


def write_demonstrations(root: Path, recordings: Iterator[Recording], robot: Robot) -> None:
    """Write a `Demonstrator`'s episodes as a dataset at `root`."""
    names = {
        "observation.state": [joint.name for joint in robot.state],
        "action": [joint.name for joint in robot.actions],
    }
    first = next(recordings)
    video = any(isinstance(pictures, Clip) for pictures in first.pictures.values())
    write_dataset(
        root,
        itertools.chain([first], recordings),
        fps=robot.control_hz,
        robot_type=robot.name,
        names=names,
        video=video,
        episodes_per_file=1 if video else 500,
    )


def record_expert(simulator: Simulator, root: Path, episodes: int) -> None:
    """Write the expert's first episodes as a dataset at `root`, whether they succeed or not."""
    play = Demonstrator(type(simulator), simulator.suite, seed=0, keeps_failures=True)
    write_demonstrations(root, filter(None, map(play, range(episodes))), simulator.suite.robot)
