"""--outpaint, --mask-invert, --mask-blur and --mask-crop."""

from pathlib import Path

import numpy as np
import pytest
from helpers import photo, pixels
from hypothesis import given
from hypothesis import strategies as st
from measure import psnr
from PIL import Image, ImageOps

from iris_cli import IrisError, Request
from iris_cli.images import canvas, png
from iris_cli.images.pictures import ORIGINAL
from iris_cli.images.regions import Box
from iris_cli.request import SETTINGS


def framed(**settings):
    return canvas.make_canvas(Request(**settings), canvas.Limits(128, 16, 0), print)


def painted(size, *boxes):
    mask = Image.new("L", size)
    for box in boxes:
        mask.paste(255, box)
    return mask


def in_green(frame):
    return frame.finish(Image.new("RGB", frame.padded_size, (0, 255, 0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "size", "kept"),
    [
        (["--outpaint", "5,0,22,9"], (128, 84), np.s_[:75, 5:106]),
        (["--outpaint", "0,0,30,0", "--mask-blur", 2, "--mask-crop", 8], (131, 75), np.s_[:, :94]),
        (["--mask", "mask.png", "--mask-invert"], (101, 75), np.s_[13:50, 21:66]),
        (["--mask", "mask.png", "--mask-crop", 0, "--mask-blur", 1.5, "--circular"], (101, 75), np.s_[:, :16]),
    ],
)
def test_the_rest_stays_exact_and_the_image_replays(iris, flags, size, kept):
    (source := photo(101, 75)).save("in.png")
    painted(source.size, (21, 13, 66, 50)).save("mask.png")
    assert iris("-p", "a cat", "--init", "in.png", "-s", 1, "-o", "x.png", *flags).status == 0
    result, left = pixels("x.png"), 5 * (size[0] == 128)
    placed = np.zeros_like(result)
    placed[:75, left : left + 101] = source
    assert result.shape[1::-1] == size
    assert (result[kept] == placed[kept]).all()
    assert (result != placed).any(2).mean() > 0.2
    assert iris("--from", "x.png", "-o", "y.png").status == 0
    assert (pixels("y.png") == result).all()


@pytest.mark.parametrize(
    "value", ["8", " 8 ", "8,8,8,8", "8, 8, 8, 8", "8 8 8 8", "8;8;8;8", "[8, 8, 8, 8]", 8, [8] * 4]
)
def test_ways_to_write_margins(value):
    assert SETTINGS["outpaint"].read("outpaint", value) == Request(init="x", outpaint=np.int64(8)).outpaint == (8,) * 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *((["--init", "in.png", "--outpaint", each], "left, top") for each in ("0", "8,8", "8,,8,8,8", "-8", "4097")),
        (["--outpaint", 8], "--init"),
        (["--init", "in.png", "--outpaint", 8, "--strength", 0], "unpainted"),
        (["--init", "in.png", "--outpaint", 4096, "-W", 4096], "120 megapixels"),
        (["--init", "in.png", "--mask-crop", 0], "add --mask"),
        (["--init", "in.png", "--mask-blur", 4], "add --mask"),
        (["--init", "in.png", "--outpaint", 8, "--mask-invert"], "add --mask"),
    ],
)
def test_refusals_come_before_the_model(command, flags, words):
    photo(64, 64).save("in.png")
    command("-d", "no/such", "-p", "a", *flags).refused(2, words)


def test_a_mask_is_empty_or_not_once_it_is_inverted_and_blurred():
    source = photo(64, 64)
    assert framed(init=source, mask=painted((64, 64)), mask_invert=True).mask.getextrema() == (255, 255)
    with pytest.raises(IrisError, match="nothing once it is inverted"):
        framed(init=source, mask=Image.new("L", (64, 64), 255), mask_invert=True)
    with pytest.raises(IrisError, match="nothing of the mask"):
        framed(init=source, mask=painted((64, 64), (30, 30, 31, 31)), mask_blur=20)


@pytest.mark.parametrize("wraps", [False, True])
def test_the_blur_is_gaussian_and_goes_round_a_circular_edge(wraps):
    mask = framed(init=photo(128, 64), mask=painted((128, 64), (0, 0, 40, 64)), mask_blur=4, circular_x=wraps).mask
    row = np.asarray(mask)[20] / 255
    assert np.allclose(row[[35, 39, 40, 44]], [0.87, 0.55, 0.45, 0.13], atol=0.02)
    assert not row[52:116].any()
    assert np.allclose(row[[0, -1]], [0.55, 0.45] if wraps else [1, 0], atol=0.02)


def test_a_border_is_painted_in_full_and_a_mask_adds_to_it():
    frame = framed(init=photo(64, 64), mask=painted((64, 64), (40, 20, 64, 44)), outpaint=(16, 0, 0, 0), mask_blur=2)
    row = np.asarray(frame.original_mask)[32]
    assert (row[:16] == 255).all()
    assert row[16] > 200 > row[18] > 0 == row[23:50].max()
    assert row[68] == 255


def test_outpainting_keeps_transparency_and_16_bits():
    deep = np.random.default_rng(0).integers(0, 2**16, (64, 64, 4)).astype(np.uint16)
    deep[:, :4, 3] = 0
    Image.new("RGBA", (64, 64)).save("in.png")
    Path("in.png").write_bytes(png.rewritten(Path("in.png").read_bytes(), (), deep))
    frame = framed(init="in.png", outpaint=(16, 0, 0, 0))
    result = in_green(frame).info[ORIGINAL].deep
    assert (result[:, 16:] == deep).all()
    assert (result[:, :16] == (0, 65535, 0, 65535)).all()
    assert frame.init.getpixel((0, 0)) == (255, 255, 255)


def test_a_small_repair_in_a_large_photo_is_one_ordinary_image():
    source = photo(600, 400).resize((6000, 4000), Image.Resampling.NEAREST)
    frame = framed(init=source, mask=painted(source.size, (5000, 100, 5200, 300)), mask_crop=28)
    assert (frame.padded_size, frame.box) == ((128, 128), (4972, 72, 256, 256))
    assert psnr(frame.init, source.crop((4972, 72, 5228, 328)).reduce(2)) > 45
    want = source.copy()
    want.paste((0, 255, 0), (5000, 100, 5200, 300))
    assert in_green(frame).tobytes() == want.tobytes()


def test_a_box_follows_a_mask_over_a_circular_edge():
    source, mask = photo(320, 320), painted((320, 320), (0, 100, 20, 140), (300, 100, 320, 140))
    frame = framed(init=source, mask=mask, mask_crop=12, circular=True)
    assert (frame.box, frame.circular) == ((288, 88, 64, 64), (False, False))
    assert psnr(frame.finish(frame.init), source) > 45
    assert in_green(frame).tobytes() == Image.composite(Image.new("RGB", mask.size, "#0f0"), source, mask).tobytes()
    assert framed(init=source, mask=ImageOps.invert(mask), mask_crop=0, circular=True).circular == (True, True)


@given(st.lists(st.tuples(st.integers(0, 59), st.integers(0, 39)), min_size=1), st.integers(0, 40), st.booleans())
def test_a_box_holds_all_of_its_mask(points, padding, wraps):
    mask = painted((60, 40), *((x, y, x + 1, y + 1) for x, y in points))
    box = Box.around(mask, padding, (wraps, wraps))
    assert box.spread(box.cut(mask), mask.size) == mask
    assert min(40, 2 * padding + 1) <= min(box.size) >= max(box.size) // 2
    assert wraps or (0 <= box.left <= 60 - box.width and 0 <= box.top <= 40 - box.height)
