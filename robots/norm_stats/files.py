"""Reading and writing `norm_stats.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from robots.errors import DataError
from robots.files import read_json

FILE_NAME = "norm_stats.json"


@attrs.frozen(eq=False)
class Stats:
    """The statistics of the state or of the actions, as float64 [width] each. Older files have no quantiles."""

    mean: np.ndarray
    std: np.ndarray
    q01: np.ndarray | None = None
    q99: np.ndarray | None = None


NormStats = Mapping[str, Stats]
"""The statistics under the keys `state` and `actions`."""


def neutral(width: int) -> Stats:
    """Statistics under which normalising changes nothing."""
    return Stats(np.zeros(width), np.ones(width), -np.ones(width), np.ones(width))


def read_norm_stats(path: Path) -> NormStats:
    content = read_json(path)
    try:
        return {key: _stats(content["norm_stats"][key]) for key in ("state", "actions")}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} is not in openpi's format ({type(error).__name__}: {error}). Under norm_stats, state and actions "
            "each need equally long lists of finite numbers: mean, std, q01, q99. Run compute-norm-stats for new ones."
        ) from error


def to_bytes(stats: NormStats) -> bytes:
    content = {
        key: {name: None if array is None else array.tolist() for name, array in attrs.asdict(value).items()}
        for key, value in stats.items()
    }
    return json.dumps({"norm_stats": content}, indent=2).encode()


def _stats(lists: Mapping[str, Any]) -> Stats:
    arrays = {
        name: np.array(lists[name], np.float64) for name in attrs.fields_dict(Stats) if lists.get(name) is not None
    }
    for name, array in arrays.items():
        if array.shape != (len(arrays["mean"]),) or not np.isfinite(array).all():
            raise ValueError(f"{name} is not a list of finite numbers")
    return Stats(**arrays)
