import colorsys
import math

import numpy as np
import pytest
from PIL import Image

from robots.errors import DataError
from robots.randomness import generator
from robots.transforms.augment import Recolouring, augment, crop_and_rotate

PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
PICTURE[0, :3] = [[0, 0, 0], [90, 90, 90], [255, 255, 255]]


def recoloured(pixel, brightness, contrast, hue):
    """openpi's formulas, a pixel at a time."""
    h, s, v = colorsys.rgb_to_hsv(*pixel / 255)
    v = v * (1 + brightness) if brightness < 0 else v * (1 - brightness) + brightness
    slope = math.tan((1 + contrast) * math.pi / 4)
    knee = slope / (2 + 2 * slope)
    v = v / slope if v < knee else 1 - (1 - v) / slope if v > 1 - knee else slope * (v - 0.5) + 0.5
    return 255 * np.array(colorsys.hsv_to_rgb((h + hue) % 1, s, v))


@pytest.mark.parametrize("settings", [(0, 0, 0), (0.3, 0.4, 0.1), (-0.2, -0.3, -0.1)])
def test_recolouring_is_the_hsv_formula(settings):
    expected = np.apply_along_axis(recoloured, -1, PICTURE, *settings)
    np.testing.assert_allclose(Recolouring(*settings)(PICTURE), expected, atol=0.51)


def test_geometry_samples_the_stated_source_point():
    y, x = np.mgrid[:224, :224]
    ramp = np.dstack([x, y, x * 0]).astype(np.uint8)
    angle, offset = math.radians(4), np.array([5.0, -3.0])
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    expected = (np.dstack([x, y]) - 111.5) @ (212 / 224 * turn).T + offset + 111.5
    np.testing.assert_allclose(
        crop_and_rotate(ramp, angle, offset)[20:-20, 20:-20, :2], expected[20:-20, 20:-20], atol=1.01
    )


@pytest.mark.parametrize("size", [(224, 224), (1, 1), (7, 53), (96, 2)])
def test_geometry_has_the_bits_of_pillows_transform_also_at_the_edges(size):
    rng = np.random.default_rng(0)
    usual = [(rng.normal(0, 0.1), rng.normal(0, 3, 2)) for _ in range(9)]
    for angle, offset in [(0, np.zeros(2)), (3, np.array([1e4, 0])), *usual]:
        picture = rng.integers(0, 256, (3, *size), np.uint8).transpose(1, 2, 0)
        picture[: size[0] // 4] = 0
        turn = 212 / 224 * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        centre = np.array(size[::-1]) / 2
        to_source = np.column_stack([turn, centre + offset - turn @ centre]).ravel().tolist()
        theirs = Image.fromarray(picture).transform(size[::-1], Image.AFFINE, to_source, Image.BILINEAR)
        np.testing.assert_array_equal(crop_and_rotate(picture, angle, offset), theirs)


@pytest.mark.parametrize("picture", [PICTURE / 255, PICTURE[..., :2], PICTURE[..., 0], PICTURE[:0]])
def test_what_is_no_rgb_picture_is_refused(picture):
    with pytest.raises(DataError, match="uint8 pictures"):
        augment({"base_0_rgb": picture}, generator(0, "test"))


def test_wrists_share_their_colours_and_keep_their_geometry():
    images = dict.fromkeys(("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"), PICTURE)
    results = [augment(images, generator(0, "test", draw)) for draw in range(200)]
    assert all(np.array_equal(result["left_wrist_0_rgb"], result["right_wrist_0_rgb"]) for result in results)
    assert 80 < sum(np.array_equal(result["left_wrist_0_rgb"], PICTURE) for result in results) < 120
    assert not any(np.array_equal(result["base_0_rgb"], PICTURE) for result in results)
