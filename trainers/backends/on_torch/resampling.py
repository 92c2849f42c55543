"""Resizes pictures on the card."""

import functools

import numpy as np
import torch
from torch import Tensor

from robots.resampling import BITS, resampled, taps
from trainers.backends.on_torch.device import to_device, to_numpy


def resample(picture: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A `Resampler`. It has a stream of its own, and so does not wait for another client's chunk."""
    with torch.cuda.stream(_stream()):
        return to_numpy(resampled(to_device(picture), rows, columns, _blended))


def _blended(lines: Tensor, count: int) -> Tensor:
    sources, shares = _taps(len(lines), count)
    return (((lines[sources] * shares).sum(dim=0, dtype=torch.int32) + 2 ** (BITS - 1)) >> BITS).byte()


@functools.lru_cache(64)
def _taps(old: int, new: int) -> tuple[Tensor, Tensor]:
    return to_device(taps(old, new))


@functools.cache
def _stream() -> torch.cuda.Stream | None:
    return torch.cuda.Stream(priority=-1) if torch.cuda.is_available() else None
