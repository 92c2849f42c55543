from collections.abc import Sequence

from trainers.cli.arguments import read_config
from trainers.cli.dispatch import COMMANDS


def main(args: Sequence[str]) -> None:
    config, _ = read_config(args, "trainbook fetch", COMMANDS["fetch"])
    from trainers.staging import fetch

    fetch(config)
