from collections.abc import Sequence

from trainers.cli.arguments import read_request


def main(args: Sequence[str]) -> None:
    config = read_request(args, "fetch").config()
    from trainers.launch.staging import fetch

    fetch(config)
