"""Records the simulator's scripted driver in the lab's own format: `python record.py recordings/dock`."""

import sys
from pathlib import Path

import numpy as np
from docking import DOCK
from worlds import Dock

from robots.sim import Rules


def record(folder, episodes=200):
    Path(folder).mkdir(parents=True)
    world = Dock(DOCK, Rules())
    for episode in range(episodes):
        world.reset(0, np.random.default_rng(episode))
        frames, ending = [], None
        while ending is None:
            frames.append({**world.observe(), "actions": world.expert_action()})
            ending = world.step(frames[-1]["actions"]).ending
        arrays = {key: np.stack([frame[key] for frame in frames]) for key in ("state", "actions", "ceiling")}
        np.savez_compressed(Path(folder, f"{episode:05}.npz"), task=frames[0]["prompt"], **arrays)


if __name__ == "__main__":
    record(sys.argv[1])
