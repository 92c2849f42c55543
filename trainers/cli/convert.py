"""The command `trainbook convert`."""

from pathlib import Path
from typing import Literal

from trainers.cli.parameters import Precision


def main(
    source: str,
    destination: Path,
    /,
    *,
    to: Literal["trainbook", "openpi-torch", "rlinf", "hf", "lerobot"] | str,
    dtype: Precision | None = None,
    norm_stats: Path | None = None,
    asset_id: str | None = None,
) -> None:
    """Write a checkpoint in the layout of openpi, RLinf, LeRobot, transformers or trainbook.

    Args:
        source: A checkpoint or run in any layout: a path, CONFIG/EXP_NAME, RUN/best, gs:// URL or Hub id.
        destination: A folder that does not exist yet.
        to: The layout to write. A model family of your own may have further ones.
        dtype: The type of the written tensors. Without it, each keeps its own.
        norm_stats: A file of statistics to write in place of the checkpoint's.
        asset_id: The name under which the statistics are kept.
    """
    from trainers.checkpoint import names
    from trainers.models.convert import convert
    from trainers.system import console

    with console.transcript():
        stats_file = norm_stats and norm_stats.expanduser()
        convert(
            names.fetched(source), destination.expanduser(), to, dtype=dtype, stats_file=stats_file, asset_id=asset_id
        )
