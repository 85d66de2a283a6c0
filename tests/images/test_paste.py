"""An edit changes nothing of the picture but what it repaints."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import photo, pixels
from measure import psnr
from PIL import Image, ImageCms, PngImagePlugin

from iris_cli import IrisError, Request
from iris_cli.images import canvas, colour
from iris_cli.images.pictures import read_picture

INSIDE = np.zeros((64, 96), bool)
INSIDE[16:40, 24:56] = True
MASK = Image.fromarray(INSIDE).convert("L")
DISPLAY_P3 = colour._profile(colour.P3, colour._srgb, grey=False)


@pytest.fixture
def edit(iris):
    def run(source, output, *flags):
        MASK.save("mask.png")
        done = iris("-p", "a cat", "-s", 1, "-S", 1, "--init", source, "--mask", "mask.png", "-o", output, *flags)
        assert done.status == 0, done
        with Image.open(output) as image:
            image.load()
        return image

    return run


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_chunks(image, name, **chunks):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    data, added = buffer.getvalue(), b"".join(chunk(kind.encode(), each) for kind, each in chunks.items())
    Path(name).write_bytes(data[:33] + added + data[33:])
    return name


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_profile_alpha_and_resolution_stay(edit, suffix):
    source = photo(96, 64)
    source.putalpha(Image.linear_gradient("L").resize(source.size))
    source.save("in.png", icc_profile=DISPLAY_P3, dpi=(300, 150))
    got = edit("in.png", f"x.{suffix}")
    assert np.array_equal(np.asarray(got)[~INSIDE], np.asarray(source)[~INSIDE])
    assert (np.asarray(got) != np.asarray(source)).any(2)[INSIDE].mean() > 0.99
    assert (got.tobytes("raw", "A"), got.info["icc_profile"]) == (source.tobytes("raw", "A"), DISPLAY_P3)
    assert (got.info.get("dpi") or (got.getexif()[282], got.getexif()[283])) == pytest.approx((300, 150), abs=0.1)


def test_the_repainted_part_is_in_the_pictures_colours(edit):
    photo(96, 64).save("p3.png", icc_profile=DISPLAY_P3)
    read_picture("p3.png").save("srgb.png")
    wide, plain = edit("p3.png", "a.png"), edit("srgb.png", "b.png")
    assert psnr(read_picture("a.png"), plain) >= 45 > psnr(wide, plain)


def test_a_hole_is_filled(edit):
    source = photo(96, 64)
    source.putalpha(Image.fromarray(~INSIDE))
    source.save("in.png")
    got = edit("in.png", "x.png")
    assert got.getchannel("A").getextrema() == (255, 255)
    assert np.array_equal(np.asarray(got)[~INSIDE], np.asarray(source)[~INSIDE])


def test_cmyk_stays_in_a_jpeg_and_is_converted_for_a_png(edit):
    source = photo(96, 64).convert("CMYK")
    source.save("in.tiff", dpi=(300, 300))
    got = edit("in.tiff", "x.jpg")
    assert (got.mode, got.info["dpi"]) == ("CMYK", (300, 300))
    assert psnr(np.asarray(got)[~INSIDE], np.asarray(source)[~INSIDE]) > 40
    assert np.array_equal(np.asarray(edit("in.tiff", "x.png"))[~INSIDE], np.asarray(source.convert("RGB"))[~INSIDE])


def test_a_rotated_photo_comes_out_upright(edit):
    exif, source = Image.Exif(), photo(96, 64)
    exif[0x0112] = 6
    source.transpose(Image.Transpose.ROTATE_90).save("in.png", exif=exif, dpi=(100, 200))
    got = edit("in.png", "x.png")
    assert np.array_equal(np.asarray(got)[~INSIDE], np.asarray(source)[~INSIDE])
    assert (got.getexif().get(0x0112), round(got.info["dpi"][0])) == (None, 200)


@pytest.mark.parametrize(("bands", "kind"), [(1, 0), (3, 2), (4, 6)])
def test_16_bits_stay(edit, bands, kind):
    values = np.random.default_rng(0).integers(300, 65536, (64, 96, bands)).astype(">u2")
    rows, header = b"".join(b"\0" + row.tobytes() for row in values), struct.pack(">IIBB3x", 96, 64, 16, kind)
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path("in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + parts)
    edit("in.png", "x.png")
    data = Path("x.png").read_bytes()
    lines = np.frombuffer(zlib.decompressobj().decompress(data[data.index(b"IDAT") + 4 :]), np.uint8).reshape(64, -1)
    assert (data[16:29], set(lines[:, 0])) == (header, {2})  # each line is stored less the one above
    got = lines[:, 1:].cumsum(0, dtype=np.uint8).view(">u2").reshape(values.shape)
    assert np.array_equal(got[~INSIDE], values[~INSIDE])
    assert (got != values)[INSIDE][:, :3].mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("size", [(6000, 4000), (48, 32)])
def test_a_picture_of_any_size_keeps_it(size):
    source, mask = Image.new("RGB", size, "teal"), Image.new("L", size)
    mask.paste(255, (9, 9, 10, 20))
    made = canvas.make_canvas(Request(init=source, mask=mask), canvas.Limits(1024, 16, 0), lambda _: None)
    assert min(made.drawn_size) >= 64 and np.prod(made.drawn_size) <= 2048 * 2048
    assert made.mask.getextrema() == (0, 255)
    got = made.finish(Image.new("RGB", made.padded_size, "red"))
    assert (got.size, sorted(got.getcolors())) == (size, [(11, (255, 0, 0)), (np.prod(size) - 11, (0, 128, 128))])


def test_a_picture_outside_the_range_of_sizes_replays(iris):
    photo(48, 32).save("in.png")
    MASK.save("mask.png")
    iris("-p", "a cat", "-s", 1, "--init", "in.png", "--mask", "mask.png", "-o", "x.png")
    assert iris("--from", "x.png", "-o", "y.png").status == 0
    assert (pixels("x.png").shape, Path("x.png").read_bytes()) == ((32, 48, 3), Path("y.png").read_bytes())
    assert "--width" not in iris("info", "x.png").out


@pytest.mark.parametrize("flags", [[], ["--circular"], ["--mask", "mask.png"]])
@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_strength_0_returns_the_same_pixels(iris, flags, suffix):
    source = photo(99, 66)
    source.putalpha(200)
    source.save("in.png", icc_profile=DISPLAY_P3)
    MASK.save("mask.png")
    assert iris("-p", "a cat", "--init", "in.png", "--strength", 0, "-o", f"x.{suffix}", *flags).status == 0
    assert np.array_equal(pixels(f"x.{suffix}"), source)


@pytest.mark.parametrize("kind", ["waves", "noise", "checks"])
def test_a_picture_that_tiles_is_left_alone(kind):
    y, x = np.mgrid[:64, :96]
    levels = {
        "waves": 128 + 60 * np.sin(x * 8 * np.pi / 96) + 60 * np.sin(y * 4 * np.pi / 64),
        "noise": np.random.default_rng(0).integers(0, 256, x.shape),
        "checks": 255 * ((x // 16 + y // 16) % 2),
    }
    tile, limits = Image.fromarray(levels[kind].astype(np.uint8)).convert("RGB"), canvas.Limits(1024, 16, 0)
    request = {"init": tile, "circular_x": True, "circular_y": True, "strength": 0.05}
    assert canvas.make_canvas(Request(**request), limits, print).init == tile
    doubled = canvas.make_canvas(Request(**request, width=192), limits, print).init
    endless = Image.fromarray(np.tile(tile, (3, 3, 1))).resize((576, 384), Image.Resampling.LANCZOS)
    assert psnr(doubled, endless.crop((192, 128, 384, 256))) >= 50


@pytest.mark.parametrize(("white", "dtype"), [(1, np.float32), (255, np.float32), (65535, np.float32), (255, np.int32)])
def test_deep_tiffs(white, dtype):
    grey = photo(40, 30).convert("L")
    Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype)).save("x.tiff")
    assert read_picture("x.tiff") == grey.convert("RGB")


def test_floats_of_no_known_range_are_refused():
    for values in ([0, 3.7], [-1, 1], [0, 1e6]):
        Image.fromarray(np.float32([values])).save("x.tiff")
        with pytest.raises(IrisError, match="values run from"):
            read_picture("x.tiff")


LINEAR, USUAL = struct.pack(">I", 100_000), struct.pack(">I", 45_455)


@pytest.mark.parametrize(
    ("chunks", "stored", "shown"),
    [
        ({"gAMA": LINEAR}, (55, 55, 55), (128, 128, 128)),
        ({"gAMA": LINEAR}, 55, (128, 128, 128)),
        ({"gAMA": USUAL}, (55, 99, 3), (55, 99, 3)),
        ({"gAMA": LINEAR, "sRGB": b"\0"}, (55, 99, 3), (55, 99, 3)),
        ({"cICP": bytes([1, 8, 0, 1])}, (55, 55, 55), (128, 128, 128)),
        ({"cICP": bytes([12, 13, 0, 1]), "gAMA": LINEAR}, (200, 100, 50), (215, 93, 31)),
        ({"cICP": bytes([1, 13, 0, 0])}, (16, 235, 16), (0, 255, 0)),
        (
            {"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)},
            (200, 100, 50),
            (215, 93, 31),
        ),
    ],
)
def test_pngs_own_colour_chunks(chunks, stored, shown):
    name = with_chunks(Image.new("L" if stored == 55 else "RGB", (4, 4), stored), "x.png", **chunks)
    assert read_picture(name).getpixel((0, 0)) == pytest.approx(shown, abs=1)


def test_those_chunks_stay_or_become_a_profile(edit):
    source = with_chunks(photo(96, 64), "in.png", cICP=bytes([12, 13, 0, 1]), gAMA=LINEAR)
    got = edit(source, "x.png")
    assert np.array_equal(np.asarray(got)[~INSIDE], pixels(source)[~INSIDE])
    assert chunk(b"cICP", bytes([12, 13, 0, 1])) in Path("x.png").read_bytes()
    assert (got.info["gamma"], got.info.get("icc_profile")) == (1, None)
    assert ImageCms.ImageCmsProfile(io.BytesIO(edit(source, "x.webp").info["icc_profile"]))
    assert read_picture("x.webp") == read_picture("x.png")
    with pytest.raises(IrisError, match="HDR"):
        read_picture(with_chunks(photo(8, 8), "hdr.png", cICP=bytes([9, 16, 0, 1])))


def test_text_chunks_stay_behind(edit):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Author", "Somebody")
    photo(96, 64).save("in.png", pnginfo=texts)
    assert "Author" not in edit("in.png", "x.png").info
