"""Records a simulator's scripted expert as a LeRobot dataset."""

from pathlib import Path

import numpy as np

from robots.datasets.writer import Recording, write_dataset
from robots.randomness import generator
from robots.sim.interface import Simulator
from robots.transforms import ReadRequest


def record_expert(simulator: Simulator, root: Path, episodes: int) -> None:
    """Write the expert's episodes as a dataset at `root`.

    Each scene is recorded with every task, so that a policy cannot tell the task from the scene.

    Scenes come from a random stream of their own: those of an evaluation are unseen.
    """
    robot = simulator.suite.robot
    read = ReadRequest(robot, [camera.slot for camera in robot.cameras if camera.slot])

    def record(episode: int) -> Recording:
        scene, task = divmod(episode, simulator.suite.num_tasks)
        simulator.reset(task, generator(0, "expert scene", scene))
        seen, actions, outcome = [], [], None
        while outcome is None:
            seen.append(read.forward(simulator.observe()))
            actions.append(simulator.expert_action())
            outcome = simulator.step(actions[-1]).ending
        numbers = {"observation.state": np.stack([sample["state"] for sample in seen]), "action": np.stack(actions)}
        pictures = {
            f"observation.images.{camera.key}": np.stack([sample["image"][camera.slot] for sample in seen])
            for camera in robot.cameras
            if camera.slot
        }
        return Recording(seen[0]["prompt"], numbers, pictures)

    names = {
        "observation.state": [joint.name for joint in robot.state],
        "action": [joint.name for joint in robot.actions],
    }
    write_dataset(root, map(record, range(episodes)), fps=robot.control_hz, robot_type=robot.name, names=names)
