from collections.abc import Sequence

from trainers.cli.arguments import read_config
from trainers.cli.dispatch import COMMANDS


def main(args: Sequence[str]) -> None:
    config, _ = read_config(args, "compute-norm-stats", COMMANDS["compute-norm-stats"])
    from trainers.statistics import compute_norm_stats

    compute_norm_stats(config)
