"""The training augmentation of openpi's JAX trainer, on uint8 pictures."""

import math
from collections.abc import Mapping

import attrs
import numpy as np
from PIL import Image

_ZOOM = 212 / 224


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
        applies, recolouring = rng.random() < 0.5, cls(*(rng.uniform(-limit, limit) for limit in (0.3, 0.4, 0.1)))
        return recolouring if applies else None

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        red, green, blue = np.moveaxis(picture, -1, 0).astype(np.float32, order="C")
        value = np.maximum(np.maximum(red, green), blue)
        chroma = value - np.minimum(np.minimum(red, green), blue)
        divisor = np.maximum(chroma, 1)
        sixths = np.where(
            value == red,
            (green - blue) / divisor,
            np.where(value == green, (blue - red) / divisor + 2, (red - green) / divisor + 4),
        )
        sixths += 6 * self.hue
        saturation = chroma / np.maximum(value, 1)
        new_value = self._value_table()[value.astype(np.uint8)]

        result = np.empty_like(picture)
        for channel, own_hue in enumerate((0, 2, 4)):
            distance = np.abs(sixths - own_hue)
            distance = np.minimum(distance, np.abs(6 - distance))
            result[..., channel] = new_value * (1 - saturation * np.clip(distance - 1, 0, 1)) + 0.5
        return result

    def _value_table(self) -> np.ndarray:
        value = np.linspace(0, 1, 256)
        value = value * (1 - abs(self.brightness)) + max(0, self.brightness)
        slope = math.tan((1 + self.contrast) * math.pi / 4)
        knee = slope / (2 + 2 * slope)
        value = np.interp(value, [0, knee, 1 - knee, 1], [0, knee / slope, 1 - knee / slope, 1])
        return (255 * value).astype(np.float32)


def crop_and_rotate(picture: np.ndarray, angle: float, offset: np.ndarray) -> np.ndarray:
    """Zoom in by 5%, turn by `angle` radians and shift by `offset` [x, y] pixels, in one resampling."""
    height, width = picture.shape[:2]
    matrix = _ZOOM * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    centre = np.array([width, height]) / 2
    to_source = np.column_stack([matrix, centre + offset - matrix @ centre]).ravel().tolist()
    image = Image.fromarray(picture)
    return np.asarray(image.transform(image.size, Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR))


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
