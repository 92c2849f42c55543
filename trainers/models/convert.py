"""Converts a checkpoint for `trainbook convert`, one layer's tensor at a time. The result appears only when whole."""

import json
import logging
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

import registry
from registry.schema.models.interface import Precision
from robots.errors import UserError, abridged
from robots.files import nearest_existing, new_folder, write_bytes
from trainers.checkpoint import lineage
from trainers.models.card import model_card
from trainers.models.layouts import Wishes
from trainers.models.loading import family_in, open_checkpoint, restore_policy

log = logging.getLogger(__name__)


def convert(
    source: Path,
    destination: Path,
    to: str,
    *,
    dtype: Precision | None = None,
    stats_file: Path | None = None,
    asset_id: str | None = None,
) -> None:
    """Write the served weights of `source` in the layout `to`. `Wishes` explains the other arguments."""
    if destination.exists() or destination.is_symlink():
        raise UserError(f"{destination} exists already. Give a new folder, or remove that one.")
    checkpoint = open_checkpoint(source)
    if checkpoint.manifest:
        checkpoint.check_files()
    if to not in (family := family_in(checkpoint)).layouts:
        fix = f"Pass --to {' or '.join(family.layouts)}." if family.layouts else "It has no other layout."
        raise UserError(f"{checkpoint.folder} is {family.title}. {fix}")
    layout = family.layouts[to]
    weights, files = layout.export(checkpoint, Wishes(np.dtype(dtype) if dtype else None, stats_file, asset_id))
    if links := lineage.of(checkpoint.folder):
        files = files | {lineage.FILE_NAME: json.dumps(links, indent=2).encode()}
    if checkpoint.origin:
        spec = restore_policy(checkpoint, registry.from_dict(checkpoint.origin["config"]))
        files = {"README.md": model_card(spec, links)} | files

    size = sum(leaf.size * weights.dtype(leaf).itemsize for leaf in weights.leaves)
    if size > (free := shutil.disk_usage(nearest_existing(destination.absolute())).free):
        raise UserError(f"{destination} would take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. Make room.")
    with new_folder(destination.absolute()) as folder:
        for name, content in files.items():
            write_bytes(folder / name, content)
        layout.write(folder, weights)

    log.info("Wrote %s: %s parameters.", destination, f"{sum(leaf.size for leaf in weights.leaves):,}")
    if weights.adapters:
        log.info("Merged the adapters of %d weights.", len(weights.adapters))
    if unused := getattr(checkpoint.params, "unused", ()):
        log.info("Left out, as the model never reads them: %s.", abridged(unused))
