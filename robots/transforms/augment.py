"""The training augmentation of openpi's JAX trainer, on uint8 pictures."""

import math
from collections.abc import Mapping

import attrs
import numpy as np

from robots.errors import DataError

_ZOOM = 212 / 224
_LEVELS = np.linspace(0, 1, 256)


@attrs.frozen
class Recolouring:
    """A random change of a picture's colours, in HSV space.

    openpi also asks for a change of saturation, which its library discards.
    """

    brightness: float
    contrast: float
    hue: float  # in turns

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Recolouring | None":
        chance, *shares = rng.random(4).tolist()
        amounts = (2 * limit * share - limit for limit, share in zip((0.3, 0.4, 0.1), shares, strict=True))
        return cls(*amounts) if chance < 0.5 else None

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        from robots.transforms import pixels  # importing Numba takes half a second

        return pixels.recoloured(_as_compiled(picture), np.float32(6 * self.hue), self._value_table())

    def _value_table(self) -> np.ndarray:
        value = _LEVELS * (1 - abs(self.brightness)) + max(0, self.brightness)
        slope = math.tan((1 + self.contrast) * math.pi / 4)
        knee = slope / (2 + 2 * slope)
        value = np.interp(value, [0, knee, 1 - knee, 1], [0, knee / slope, 1 - knee / slope, 1])
        return (255 * value).astype(np.float32)


def crop_and_rotate(picture: np.ndarray, angle: float, offset: np.ndarray) -> np.ndarray:
    """Zoom in by 5%, turn by `angle` radians and shift by `offset` [x, y] pixels, in one resampling."""
    from robots.transforms import pixels

    matrix = _ZOOM * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    centre = np.array(picture.shape[1::-1]) / 2
    return pixels.resampled(_as_compiled(picture), np.column_stack([matrix, centre + offset - matrix @ centre]))


def _as_compiled(picture: np.ndarray) -> np.ndarray:
    """The picture as the one type of array for which the loops are compiled. They do not check their indices."""
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        raise DataError(f"Augmentation takes uint8 pictures [H, W, 3], not {picture.dtype} {picture.shape}.")
    view = np.ascontiguousarray(picture).view()
    view.flags.writeable = False
    return view


def augment(images: Mapping[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Crop, rotate and recolour a sample's pictures at random.

    Wrist cameras keep their geometry and share one recolouring. The draws do not depend on the cameras present.
    """
    angle, shift = math.radians(rng.uniform(-5, 5)), rng.uniform(-1, 1, 2) * (1 - _ZOOM) / 2
    scene_colours, wrist_colours = Recolouring.draw(rng), Recolouring.draw(rng)
    result = {}
    for slot, picture in images.items():
        if "wrist" not in slot:
            picture = crop_and_rotate(picture, angle, shift * picture.shape[1::-1])
        recolour = wrist_colours if "wrist" in slot else scene_colours
        result[slot] = recolour(picture) if recolour else picture
    return result
