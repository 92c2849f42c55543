"""The small files beside OpenVLA-OFT's weights: its constants and its statistics."""

import json
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from robots.errors import DataError, did_you_mean
from robots.files import read_json
from robots.norm_stats import neutral
from trainers.data.statistics import Statistics
from trainers.models.openvla.architecture import Constants

STATISTICS = "dataset_statistics.json"
_CONFIG, _PREPROCESSOR = "config.json", "preprocessor_config.json"


def small_files(folder: Path) -> dict[str, bytes]:
    """The JSON files that a checkpoint takes along unchanged. The index is left out, as it describes other shards."""
    return {file.name: file.read_bytes() for file in sorted(folder.glob("*.json")) if ".index." not in file.name}


def read_constants(folder: Path) -> Constants:
    usual = Constants()
    try:
        text, pictures = _read(folder / _CONFIG).get("text_config") or {}, _read(folder / _PREPROCESSOR)
        means, deviations = (
            tuple(map(tuple, np.array(pictures.get(key, default), float).reshape(2, 3).tolist()))
            for key, default in (("means", usual.means), ("stds", usual.deviations))
        )
        epsilon, base = (
            float(text.get("rms_norm_eps", usual.norm_epsilon)),
            float(text.get("rope_theta", usual.rope_base)),
        )
        if not np.isfinite([epsilon, base, *np.ravel([means, deviations])]).all():
            raise ValueError("one of rms_norm_eps, rope_theta, means and stds is not finite")
        return Constants(norm_epsilon=epsilon, rope_base=base, means=means, deviations=deviations)
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(
            f"{_CONFIG} or {_PREPROCESSOR} in {folder} is not OpenVLA-OFT's: {error}. Copy them again."
        ) from error


def read_statistics(file: Path, key: str | None, width: int) -> Statistics:
    """The statistics named `key`, or the only ones, from `file` laid over the `norm_stats` of the config beside it."""
    inherited, own = _read(file.with_name(_CONFIG)).get("norm_stats"), _read(file)
    sets = (inherited if isinstance(inherited, dict) else {}) | own
    wanted = (key, f"{key}_no_noops") if key else tuple(own or sets) if len(own or sets) == 1 else ()
    if (name := next((name for name in wanted if name in sets), None)) is None:
        raise DataError(
            f"{file} has no statistics{f' named {key}' * bool(key)}.{did_you_mean(key or '', sets)} "
            + (f"Pass --data.assets.asset-id with one of {', '.join(own or sets)}." if sets else "Copy it there.")
        )
    try:
        action = sets[name]["action"]
        low, high = (np.array(action[quantile], float).reshape(width) for quantile in ("q01", "q99"))
        scaled = np.array(action.get("mask", [True] * width), bool).reshape(width)
        if not np.isfinite([low, high]).all():
            raise ValueError("a quantile is not finite")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{name}.action in {file} needs q01 and q99 of {width} numbers each: {error}.") from error
    low, high = np.where(scaled, low, -1), np.where(scaled, high, 1)
    stats = attrs.evolve(neutral(width), std=np.abs(high - low) / 2, q01=low, q99=high)
    return Statistics({"actions": stats}, file.read_bytes() if file.is_file() else b"{}", file)


def neutral_statistics(key: str | None, width: int) -> Statistics:
    """Statistics that leave actions unchanged, for random weights."""
    content = {key or "none": {"action": {"q01": [-1] * width, "q99": [1] * width}}}
    return Statistics({"actions": neutral(width)}, json.dumps(content).encode(), Path(STATISTICS))


def _read(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(file) if file.is_file() else {}, dict):
        raise DataError(f"{file} must hold a JSON object. Copy it again.")
    return content
