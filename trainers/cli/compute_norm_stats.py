"""The command `trainbook compute-norm-stats`."""

from pathlib import Path

from registry.command_line import Request
from trainers.cli.output import print_table
from trainers.cli.parameters import Limit


def main(request: Request, *, max_frames: Limit = None, plot: Path | None = None) -> None:
    """Compute the normalisation statistics of an entry's dataset.

    Args:
        max_frames: Read at most this many frames. The default is all.
        plot: Draw each joint's distribution into this .png, .svg or .pdf file.
    """
    from robots.norm_stats.ranges import is_flat
    from trainers.data import statistics
    from trainers.data.plots import plot_distributions
    from trainers.runs import plots

    if plot:
        plots.check_name(plot)
    computed = statistics.compute_for(request.config(), max_frames)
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
            for index, joint in enumerate(getattr(computed.robot, key))
        ],
    )
    if plot:
        plot_distributions(statistics.sample_values(computed), computed.statistics.values, computed.robot, plot)
