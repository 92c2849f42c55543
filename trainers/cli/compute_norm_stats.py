from collections.abc import Sequence
from pathlib import Path

from trainers.cli.arguments import Parser, positive, read_request
from trainers.cli.output import print_table


def parser() -> Parser:
    parser = Parser("compute-norm-stats", add_help=False)
    parser.add_argument("--max-frames", "--max_frames", type=positive)
    parser.add_argument("--plot", type=Path)
    return parser


def main(args: Sequence[str]) -> None:
    options, rest = parser().parse_known_args(args)
    config = read_request(rest, "compute-norm-stats", usage="[--max-frames N] [--plot FILE]").config()
    from robots.norm_stats.ranges import is_flat
    from trainers.data import statistics
    from trainers.runs import plots

    if options.plot:
        plots.check_name(options.plot)
    computed = statistics.compute_for(config, options.max_frames)
    columns = ("mean", "std", "minimum", "q01", "q99", "maximum")
    print_table(
        ["of", "joint", "unit", *columns, "note"],
        [
            [
                key,
                joint.name,
                joint.unit,
                *(f"{getattr(found, name)[index]:.4g}" for name in columns),
                "widened" * int(is_flat(found)[index]),
            ]
            for key, found in computed.measured.items()
            for index, joint in enumerate(getattr(computed.data.robot, key))
        ],
    )
    if options.plot:
        plots.plot_distributions(
            statistics.sample_values(computed), computed.statistics.values, computed.data.robot, options.plot
        )
