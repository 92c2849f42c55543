from collections.abc import Sequence

from trainers.cli.arguments import read_config
from trainers.cli.dispatch import COMMANDS

_SWITCHES = {"dry_run": "Only check the config against what is on this machine. Nothing is written."}


def main(args: Sequence[str]) -> None:
    config, switches = read_config(args, "train", COMMANDS["train"], _SWITCHES)
    from trainers import launch

    if "dry_run" in switches:
        launch.dry_run(config)
    else:
        launch.train(config)
