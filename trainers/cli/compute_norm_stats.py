from collections.abc import Sequence

from trainers.cli.arguments import read_request


def main(args: Sequence[str]) -> None:
    config = read_request(args, "compute-norm-stats").config()
    from trainers.statistics import compute_norm_stats

    compute_norm_stats(config)
