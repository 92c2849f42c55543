"""The augmentation's loops over pixels, which Numba compiles on first use and keeps beside this file.

Lookups and arithmetic are in separate loops over flat arrays, so that the arithmetic compiles to vector instructions.
"""

import numba
import numpy as np
from numpy import float32, int32, uint32

_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")


@_compiled
def resampled(picture: np.ndarray, to_source: np.ndarray) -> np.ndarray:
    """Sample a picture bilinearly at `to_source` [2, 3] times each pixel's centre, with black outside.

    The result is that of Pillow's affine transform, which rounds down.
    """
    height, width, _ = picture.shape
    pairs, stride = _pairs_in_a_frame(picture), uint32(3 * width + 6)
    (xx, xy, x0), (yx, yy, y0) = to_source[0], to_source[1]
    result, across, down = np.empty((height, 3 * width), np.uint8), np.empty(width), np.empty(width)
    places, masks, colours = np.empty(width, uint32), np.empty(width, int32), np.empty(width, int32)
    upper, lower = np.empty(width, np.int64), np.empty(width, np.int64)  # the pairs above and below each point
    for row in range(height):
        for at in range(width):
            x, y = xx * (int32(at) + 0.5) + xy * (row + 0.5) + x0, yx * (int32(at) + 0.5) + yy * (row + 0.5) + y0
            left, top = np.floor(x - 0.5), np.floor(y - 0.5)
            across[at], down[at] = x - 0.5 - left, y - 0.5 - top
            masks[at] = -int32((x >= 0) & (x < width) & (y >= 0) & (y < height))
            places[at] = int32((top + 1) * stride + 3 * left + 3) & masks[at]
        any_light = 0
        for at in range(width):
            upper[at], lower[at] = pairs[places[at]], pairs[places[at] + stride]
            any_light |= upper[at] | lower[at]
        if not any_light:  # as in the borders of a picture that is not square
            result[row] = 0
            continue
        for at in range(width):
            colour = int32(0)
            for shift in (0, 8, 16):
                above, below = _mix(upper[at], shift, across[at]), _mix(lower[at], shift, across[at])
                colour |= int32(above + (below - above) * down[at]) << shift
            colours[at] = colour & masks[at]
        line = result[row]
        for at in range(width):
            line[3 * at], line[3 * at + 1], line[3 * at + 2] = colours[at], colours[at] >> 8, colours[at] >> 16
    return result.reshape(picture.shape)


@_compiled
def _pairs_in_a_frame(picture: np.ndarray) -> np.ndarray:
    """The picture's bytes, with its edges repeated once all around. From each on, two pixels are read as one number."""
    height, length = len(picture), picture[0].size
    framed = np.zeros((height + 3, length + 6), np.uint8)
    for row in range(height + 2):
        source, line = picture[min(max(row - 1, 0), height - 1)].ravel(), framed[row, 3:]
        for at in range(length):
            line[at] = source[at]
        for at in range(3):
            framed[row, at], line[length + at] = source[at], source[length - 3 + at]
    return np.lib.stride_tricks.as_strided(framed.ravel()[:8].view(np.int64), (framed.size - 7,), (1,))


@_compiled
def _mix(pair: int, shift: int, share: float) -> float:
    start, end = int32(pair >> shift & 255), int32(pair >> (shift + 24) & 255)
    return start + int32(end - start) * share


@_compiled
def recoloured(picture: np.ndarray, turn: float32, values: np.ndarray) -> np.ndarray:
    """Turn each pixel's hue by `turn` sixths of the circle, and look its value up in `values`."""
    source, count = picture.ravel(), picture.size // 3
    result, old_value, new_value = np.empty_like(source), np.empty(count, np.uint8), np.empty(count, float32)
    for at in range(count):
        old_value[at] = max(source[3 * at], source[3 * at + 1], source[3 * at + 2])
    for at in range(count):
        new_value[at] = values[old_value[at]]
    zero, one, two, four, six = float32(0), float32(1), float32(2), float32(4), float32(6)
    for at in range(count):
        red, green, blue = float32(source[3 * at]), float32(source[3 * at + 1]), float32(source[3 * at + 2])
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        rise = green - blue if value == red else blue - red if value == green else red - green
        sixths = rise / max(chroma, one) + (zero if value == red else two if value == green else four) + turn
        saturation = chroma / max(value, one)
        for channel in range(3):
            distance = abs(sixths - float32(2 * channel))
            share = min(max(min(distance, abs(six - distance)) - one, zero), one)
            result[3 * at + channel] = int32(new_value[at] * (one - saturation * share) + float32(0.5))
    return result.reshape(picture.shape)
