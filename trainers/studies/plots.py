"""Draws a comparison's curves with their bands, for a paper."""

from pathlib import Path

from robots.errors import UserError
from trainers.runs.plots import check_name
from trainers.studies.comparison import Comparison

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31", "#7F7F7F")
"""After Okabe and Ito, so that colour-blind readers can tell them apart."""


def plot_bands(comparison: Comparison, file: Path) -> None:
    """A line for each group's mean, in a band of its 95% interval, at the width of one column."""
    import matplotlib
    from matplotlib.figure import Figure

    check_name(file)
    metric = comparison.metric
    curves = {own.label: curve for own in comparison.members if (curve := own.curves([metric])[metric])}
    if not curves:
        raise UserError(f"{metric} is not logged by step, so it has no curve. Leave out --plot.")
    with matplotlib.rc_context({"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False}):
        figure = Figure(figsize=(3.6, 2.4 + 0.16 * len(curves)), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel=metric)
        for number, curve in enumerate(curves.values()):
            steps, colour = list(curve), COLOURS[number % len(COLOURS)]
            means, lows, highs = zip(*curve.values(), strict=True)
            dashes = ("-", "--", ":")[number // len(COLOURS) % 3]
            axes.plot(steps, means, dashes, color=colour, linewidth=1.3, marker="." * (len(steps) < 20))
            if lows[0] is not None:
                axes.fill_between(steps, lows, highs, color=colour, alpha=0.18, linewidth=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.grid(axis="y", alpha=0.25, linewidth=0.5)
        figure.legend(axes.lines, list(curves), loc="outside lower center", frameon=False)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=300, bbox_inches="tight")
