"""Checks the layout of pictures, and resizes them."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np
from PIL import Image

from robots.errors import DataError
from robots.transforms.chain import Sample, Transform

log = logging.getLogger(__name__)

_WORTH_A_THREAD = 2**19  # values of a picture

Resampler = Callable[[np.ndarray, int, int], np.ndarray | None]
"""Gives a uint8 picture so many rows and columns, with the bits of Pillow's bilinear filter. None declines."""


def as_array(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise DataError(f"{name} must be an array, and its rows differ in length or are nested too deeply.") from None


def as_picture(value: Any, name: str) -> np.ndarray:
    """Convert a picture to uint8 [height, width, 3]. It may hold floats in [0, 1], and have its channels first."""
    array = as_array(value, name)
    if array.ndim != 3 or 3 not in array.shape[::2] or array.dtype.kind not in "iuf" or not array.size:
        raise DataError(f"{name} must be an RGB picture, [H, W, 3] or [3, H, W], not {array.dtype} {array.shape}.")
    if array.dtype != np.uint8:
        scaled = 255 * array if array.dtype.kind == "f" else array
        if not ((scaled > -1) & (scaled < 256)).all():
            raise DataError(f"{name} has values from {array.min()} to {array.max()}. Send uint8, or floats in [0, 1].")
        array = scaled.astype(np.uint8)  # truncates, as openpi does
    return np.moveaxis(array, 0, -1) if array.shape[0] == 3 else array


def resize_with_pad(
    picture: np.ndarray, height: int, width: int, *, antialias: bool = True, resampler: Resampler | None = None
) -> np.ndarray:
    """Fit a picture into the size without distorting it, centred on black: 0 for uint8, -1 for floats in [-1, 1]."""
    if picture.shape[:2] == (height, width):
        return picture
    ratio = max(picture.shape[0] / height, picture.shape[1] / width)
    rows, columns = (max(1, int(side / ratio)) for side in picture.shape[:2])

    def resized(array: np.ndarray) -> np.ndarray:
        image, size = Image.fromarray(array), (columns, rows)
        if antialias:
            return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
        return np.asarray(image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR))

    canvas = np.full((height, width, 3), 0 if picture.dtype == np.uint8 else -1, picture.dtype)
    if picture.dtype == np.uint8 and not picture.max():  # as for a camera that the robot lacks
        return canvas
    top, left = (height - rows) // 2, (width - columns) // 2
    if antialias and picture.dtype == np.uint8:
        inner = resampler(picture, rows, columns) if resampler else None
        inner = resized(picture) if inner is None else inner
    else:  # in floats, also because `transform` would round integers down
        inner = np.dstack([resized(picture[..., channel].astype(np.float32)) for channel in range(3)])
    canvas[top : top + rows, left : left + columns] = inner.round() if picture.dtype == np.uint8 else inner
    return canvas


@attrs.frozen
class Resize(Transform):
    """Fits every picture into a square of `size` pixels, with black borders. A `resampler` stands in for Pillow."""

    size: int
    antialias: bool = True
    resampler: Resampler | None = None

    def forward(self, sample: Sample) -> Sample:
        def resize(picture: np.ndarray) -> np.ndarray:
            return resize_with_pad(picture, self.size, self.size, antialias=self.antialias, resampler=self.resampler)

        pictures = sample["image"]
        if (self.resampler and self.antialias) or all(picture.size < _WORTH_A_THREAD for picture in pictures.values()):
            return {**sample, "image": {slot: resize(picture) for slot, picture in pictures.items()}}
        with ThreadPoolExecutor() as threads:  # a robot may be waiting
            return {**sample, "image": dict(zip(pictures, threads.map(resize, pictures.values()), strict=True))}


@attrs.define
class FitCameras(Transform):
    """Keeps the cameras in `sizes`, each fitted into its height and width. It warns once if that adds borders."""

    sizes: Mapping[str, tuple[int, int]]
    warns: bool = True

    def forward(self, sample: Sample) -> Sample:
        for slot, (height, width) in self.sizes.items():
            rows, columns, _ = sample["image"][slot].shape
            is_other_shape = abs(rows * width - columns * height) > max(rows, columns)
            if self.warns and is_other_shape and sample["image"][slot].any():
                log.warning(
                    "A picture for %s is %d x %d, and the model takes %d x %d, so it gets black borders. Send pictures "
                    "in the shape in which they were recorded.",
                    *(slot, rows, columns, height, width),
                )
                self.warns = False
        images = {slot: resize_with_pad(sample["image"][slot], *size) for slot, size in self.sizes.items()}
        return {**sample, "image": images, "image_mask": {slot: sample["image_mask"][slot] for slot in self.sizes}}
