"""The command `trainbook record`."""

from pathlib import Path
from typing import Annotated

from registry.lookup import load_user_configs
from robots import suites
from robots.errors import UserError, printable
from trainers.cli.parameters import Count, Limit, Suggested, whole_number


def main(
    simulator: Annotated[str, Suggested(lambda: suites.SUITES)],
    folder: Path,
    /,
    *,
    episodes: Annotated[int, whole_number(1, 1_000_000)] = 50,
    parallel: Limit = None,
    seed: Count = 0,
) -> None:
    """Record the successful episodes of a simulator's scripted expert as a LeRobot v3.0 dataset.

    Args:
        simulator: A simulator with an expert, such as aloha_transfer_cube.
        folder: A new folder for the dataset.
        episodes: How many episodes to keep.
        parallel: The number of processes. Without it, there is one for each core, as memory allows.
        seed: Decides the scenes.
    """
    load_user_configs()  # they may add simulators
    suite, folder = suites.suite(simulator), folder.expanduser()
    if folder.is_symlink() or folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Give a new folder, or remove that one.")
    from trainers.data.demonstrations import record
    from trainers.system import host

    processes = min(episodes, parallel or host.room_for_processes(suite.memory_bytes))
    record(suite, folder.absolute(), episodes, processes=processes, seed=seed)
    print(printable(f"Wrote {episodes} episodes to {folder}. Train on them with --data.robot {suite.robot.name}."))
