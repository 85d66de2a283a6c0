"""A picture with sound pixels is used whatever the state of its metadata, and no picture gives a traceback."""

import io
import random
import struct
import sys
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import photo
from measure import psnr
from PIL import Image, ImageCms, PngImagePlugin

from iris_cli import IrisError
from iris_cli.images import foreign, formats, png
from iris_cli.images.paste import paste
from iris_cli.images.pictures import read_original, read_picture, upright_size
from iris_cli.request import InputFile

PICTURE = photo(24, 16)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="1" dc:description="a cat"/></x:xmpmeta>'
KINDS = ["PNG", "JPEG", "WEBP", "AVIF", "TIFF", "HEIF"]


def exif(*entries):
    """Each entry is a tag, a type, a count and four bytes."""
    listed = b"".join(struct.pack(">HHI4s", *each) for each in entries)
    return b"Exif\0\0MM\0*\0\0\0\x08" + struct.pack(">H", len(entries)) + listed + bytes(4)


def encoded(kind, **options):
    buffer = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(PICTURE).save(buffer, **options)
    else:
        PICTURE.save(buffer, kind, **options)
    return buffer.getvalue()


def read(data):
    notices = []
    return read_picture(InputFile("x", data), notices.append), notices


@cache
def furnished(kind):
    """A file with every kind of metadata, and the ranges of its bytes that hold those."""
    tags = Image.Exif()
    tags.update({274: 1, 270: "a cat", 282: 72, 283: 72, 296: 3, 0x8769: {0x9286: b"UNICODE\0\0a", 0xA005: {1: "R98"}}})
    options = {"exif": tags.tobytes(), "icc_profile": PROFILE, "xmp": XMP, "dpi": (72, 72), "comment": "a cat"}
    if kind == "PNG":
        (texts := PngImagePlugin.PngInfo()).add_text("parameters", "a cat\nSteps: 1", zip=True)
        texts.add_itxt("XML:com.adobe.xmp", XMP)
        more = [(b"gAMA", struct.pack(">I", 45455)), (b"cHRM", bytes(range(32))), (b"sRGB", b"\0"), (b"tIME", bytes(7))]
        data = png.rewritten(encoded(kind, pnginfo=texts, **options), more, None)
        return data, [range(33, data.index(b"IDAT") - 4)]
    data = encoded(kind, **options)
    if kind == "JPEG":
        found, at = [], 2
        while data[at + 1] >= 0xE0:
            found.append(range(at + 4, at := at + 2 + int.from_bytes(data[at + 2 : at + 4])))
        return data, found
    found = [range(at, at + len(each)) for each in (PROFILE, XMP) if (at := data.find(each)) > 0]
    if kind == "TIFF":
        entries = range(10, 10 + 12 * data[8], 12)
        own = [at for at in entries if data[at] + 256 * data[at + 1] in (270, 274, 282, 296, 34665, 34675)]
        return data, found + [range(at + 2, at + 12) for at in own]
    return data, [*found, range(at := data.index(b"MM\0*"), at + 100)]


def mutated(data, ranges, chance):
    data, place = bytearray(data), chance.choice(ranges)
    for _ in range(chance.choice([1, 1, 2, 8])):
        data[chance.choice(place)] = chance.choice([0, 1, 2, 5, 7, 255, chance.randrange(256)])
    if data.startswith(png.SIGNATURE) and chance.random() < 0.5:  # as a program wrote it, with its checksums right
        return png.join(png.chunks(bytes(data)))
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_sound_pixels_are_read_whatever_the_metadata(kind, rounds):
    data, ranges = furnished(kind)
    plain = read_original(InputFile("x", data)).colours
    turns = {plain.tobytes(), *(plain.transpose(each).tobytes() for each in Image.Transpose)}
    for seed in range(rounds):
        file = InputFile(f"seed {seed}", mutated(data, ranges, random.Random(seed)))
        original = read_original(file, notify=(notices := []).append)
        assert original.colours.tobytes() in turns or "converted" in notices[-1], file
        assert paste(original, original.srgb(), Image.new("L", original.size, 128)).size == original.size
        assert original.srgb().size == upright_size(file), file
        assert isinstance(foreign.describe_picture(file).text, str)


@pytest.mark.parametrize("rounds", [15, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [*KINDS, "BMP", "GIF", "PPM", "TGA"])
def test_any_damage_gives_a_picture_or_one_line(kind, rounds):
    data = furnished(kind)[0] if kind in KINDS else encoded(kind)
    for seed in range(rounds):
        chance = random.Random(seed)
        damaged = mutated(data, [range(len(data))], chance)[: chance.choice([None, chance.randrange(len(data))])]
        try:
            assert read_original(InputFile("x.pic", damaged)).colours.mode in ("L", "RGB", "CMYK")
        except IrisError as error:
            assert "x.pic" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("six", [(3, 1, b"\0\6"), (4, 1, b"\0\0\0\6"), (2, 2, b"6"), (1, 1, b"\6")])
def test_orientation_holds_beside_a_resolution_that_is_text(kind, six):
    picture, notices = read(encoded(kind, exif=exif((274, *six), (282, 2, 3, b"72"), (296, 3, 1, b"\0\3"))))
    assert (picture, notices) == (read(encoded(kind))[0].transpose(Image.Transpose.ROTATE_270), [])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_notice_says_what_mattered(kind):
    plain = read(encoded(kind))[0]
    for options, words in (
        ({"exif": b"Exif\0\0nonsense"}, ["upright"]),
        ({"exif": exif((274, 3, 1, b"\0\x63"))}, ["upright"]),
        ({"icc_profile": PROFILE[:200]}, ["sRGB"]),
        ({"xmp": b"\xff<<"}, []),
    ):
        picture, notices = read(encoded(kind, **options))
        assert (picture, [each.split()[-1] for each in notices]) == (plain, words)


def test_a_profile_without_an_inverse_is_applied_at_once():
    notices, flat = [], PROFILE.replace(b"gXYZ", b"?XYZ").replace(b"rXYZ", b"gXYZ")
    at = flat.index(b"?XYZ")
    flat = flat[:at] + b"rXYZ" + PROFILE[PROFILE.index(b"rXYZ") + 4 :][:8] + flat[at + 12 :]  # green is red too
    original = read_original(InputFile("x", encoded("PNG", icc_profile=flat)), notify=notices.append)
    assert (original.profile, len(notices), "one way" in notices[0]) == (None, 1, True)


def test_one_damaged_chunk_costs_no_other():
    swapped = PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    data = encoded("PNG", exif=exif((274, 3, 1, b"\0\6")), icc_profile=swapped)
    for chunk in ((b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 << 20))), (b"pHYs", b"\1")):
        assert read(png.rewritten(data, [chunk], None)) == (read(data)[0], [])


def test_a_bad_picture_fails_only_its_own_row(iris):
    data = encoded("AVIF")
    start = data.index(b"mdat") + 4
    Path("bad.avif").write_bytes(data[:start] + bytes(len(data) - start))
    Path("odd.jpg").write_bytes(encoded("JPEG", exif=exif((274, 3, 1, b"\0\6"), (282, 2, 3, b"72"))))
    Path("rows.csv").write_text("prompt,init\na,bad.avif\nb,odd.jpg\n")
    done = iris("-f", "rows.csv", "-s", 1)
    assert (done.status, done.out, "line 2: can't read bad.avif" in done.err) == (1, "00002-b.png\n", True)
    assert [formats.read_record(Path("00002-b.png"))["settings"][side] for side in ("width", "height")] == [64, 96]


def test_heic(monkeypatch):
    data = encoded("HEIF", quality=95, exif=exif((274, 3, 1, b"\0\6")))
    assert psnr(np.asarray(read(data)[0]), np.asarray(PICTURE.transpose(Image.Transpose.ROTATE_270))) > 25
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(IrisError, match="pip install pillow-heif"):
        read(data)
