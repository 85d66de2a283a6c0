"""Masks as editors, ComfyUI and labelling tools save them."""

import numpy as np
import pytest
from helpers import photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from iris_cli import IrisError
from iris_cli.images.masks import read_mask
from iris_cli.images.pictures import read_original

PHOTO = photo(96, 64)
PART = np.zeros((64, 96), bool)
PART[16:40, 24:56] = True


def painted(inside, outside, dtype=np.uint8):
    inside, outside = (np.asarray(each) for each in (inside, outside))
    return Image.fromarray(np.where(PART[..., None] if inside.ndim else PART, inside, outside).astype(dtype))


def with_hole(picture, hidden=None):
    pixels = np.array(picture.convert("RGBA"))
    pixels[PART, 3] = 0
    pixels[PART, :3] = pixels[PART, :3] if hidden is None else hidden
    return Image.fromarray(pixels)


def labelled(palette):
    image = painted(1, 0).convert("P")
    image.putpalette(palette)
    return image


def read(image, name="mask.png", picture=PHOTO, **options):
    image.save(name, **options)
    return np.asarray(read_mask(name, read_original(picture), lambda _: None))


MASKS = {
    "white on black": painted(255, 0),
    "one bit": Image.fromarray(PART),
    "white on transparent": painted((255, 255, 255, 255), (255, 255, 255, 0)),
    "white on transparent black": painted((255, 255, 255, 255), (0, 0, 0, 0)),
    "opaque with an alpha channel": painted((255, 255, 255, 255), (0, 0, 0, 255)),
    "a hole in the photo": with_hole(PHOTO),
    "ComfyUI's, whose hole is black": with_hole(PHOTO, 0),
    "a hole in another photo": with_hole(photo(96, 64, 9)),
    "a hole in black": painted((0, 0, 0, 0), (0, 0, 0, 255)),
    "black strokes": painted((0, 0, 0, 255), (0, 0, 0, 0)),
    "red strokes": painted((255, 0, 0, 255), (0, 0, 0, 0)),
    "red on black": painted((255, 0, 0), (0, 0, 0)),
    "labelme's palette": labelled([0, 0, 0, 128, 0, 0]),
    "class numbers": painted(3, 0),
    "class numbers in RGB": painted((1, 1, 1), (0, 0, 0)),
    "class numbers in 16 bits": painted(1, 0, np.uint16),
    "255 in 16 bits": painted(255, 0, np.uint16),
    "16 bits": painted(65535, 0, np.uint16),
}


@pytest.mark.parametrize("kind", MASKS)
def test_each_kind_repaints_the_same_part(kind):
    assert np.array_equal(read(MASKS[kind]), 255 * PART)


@pytest.mark.parametrize("picture", [PHOTO.convert("L"), Image.new("RGB", PHOTO.size, "teal")], ids=["grey", "flat"])
def test_a_hole_in_a_copy_of_a_plain_picture(picture):
    assert np.array_equal(read(with_hole(picture), picture=picture), 255 * PART)


@pytest.mark.parametrize("white", [1, 255])
def test_floats(white):
    assert np.array_equal(read(painted(white, 0, np.float32), "mask.tiff"), 255 * PART)


def test_jpegs_ripples_repaint_nothing():
    shifted = np.roll(PART, (3, 3), (0, 1))
    assert np.array_equal(read(Image.fromarray(shifted).convert("L"), "mask.jpg", quality=90), 255 * shifted)


def test_grey_still_blends():
    ramp = Image.linear_gradient("L").resize(PHOTO.size)
    assert np.array_equal(read(ramp), ramp)
    assert np.array_equal(read(Image.merge("LA", [Image.new("L", ramp.size, 255), ramp])), ramp)
    assert np.array_equal(read(painted(100, 0)), 100 * PART)


def test_one_small_mark_on_a_large_mask():
    for mode, colour in (("RGB", "red"), ("RGBA", "white"), ("RGBA", "black")):
        mask = Image.new(mode, (3000, 2000))
        mask.putpixel((7, 7), Image.new(mode, (1, 1), colour).getpixel((0, 0)))
        assert np.argwhere(read(mask, compress_level=1) == 255).tolist() == [[7, 7]]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (painted(0, 0), "repaint nothing"),
        (painted((255, 255, 255, 0), (255, 255, 255, 0)), "repaint nothing"),
        (painted(2, 1), "repaint nothing"),
        (PHOTO, "copy of the picture"),
        (Image.composite(Image.new("RGB", PHOTO.size, "white"), PHOTO, Image.fromarray(PART)), "copy of the picture"),
        (painted((255, 0, 0), (255, 255, 255)), "no black"),
        (
            Image.merge("LA", [painted(0, 0), Image.fromarray(np.tile(np.arange(96) < 48, (64, 1))).convert("L")]),
            "either",
        ),
    ],
)
def test_what_is_refused(mask, words):
    with pytest.raises(IrisError, match=words):
        read(mask)


@given(st.sampled_from(["1", "L", "LA", "RGB", "RGBA", "P"]), st.integers(1, 4), st.binary(min_size=64, max_size=64))
def test_any_picture_is_a_mask_or_gets_one_line(mode, side, data):
    try:
        mask = read_mask(Image.frombytes(mode, (side, side), data), read_original(PHOTO), lambda _: None)
    except IrisError as error:
        assert "white" in str(error)
    else:
        assert (mask.mode, mask.size, bool(mask.getbbox())) == ("L", (side, side), True)
