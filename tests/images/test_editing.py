import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import notices, photo, pixels
from hypothesis import given
from hypothesis import strategies as st
from measure import psnr
from PIL import Image, ImageCms

from iris_cli import IrisError, Pipeline, Request
from iris_cli.engine.generation import Generation
from iris_cli.images import canvas
from iris_cli.images.pictures import read_picture


def saved(image, name, **options):
    image.save(name, **options)
    return read_picture(name)


@pytest.mark.parametrize(
    ("mode", "name", "least"),
    [("RGB", "x.png", 99), ("RGBA", "x.tga", 99), ("P", "x.gif", 30), ("CMYK", "x.jpg", 35), ("RGB", "x.WEBP", 33)],
)
def test_modes_and_formats(mode, name, least):
    image = photo(67, 45)
    assert psnr(saved(image.quantize() if mode == "P" else image.convert(mode), name), image) >= least


@pytest.mark.parametrize("name", ["x.png", "x.tiff", "x.pgm"])
def test_grey_in_8_and_16_bits(name):
    grey = photo(40, 30).convert("L")
    assert saved(grey, name) == grey.convert("RGB")
    assert saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), name) == grey.convert("RGB")


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.webp", "x.tiff"])
def test_exif_rotation(name):
    image, exif = photo(80, 48), Image.Exif()
    exif[0x0112] = 6
    assert (
        psnr(
            saved(
                image.transpose(Image.Transpose.ROTATE_90), name, exif=exif, quality=95 if name != "x.tiff" else None
            ),
            image,
        )
        >= 33
    )


def test_hidden_colours_do_not_matter():
    alpha = Image.linear_gradient("L").resize((32, 32)).point(lambda value: 0 if value < 128 else value)
    results = []
    for seed in (1, 2):
        image = Image.composite(photo(32, 32), photo(32, 32, seed), alpha.point(lambda value: 255 * bool(value)))
        image.putalpha(alpha)
        results.append(saved(image, "x.png"))
    assert results[0] == results[1]
    assert results[0].getpixel((0, 0)) == (255, 255, 255)
    palette = Image.new("P", (4, 4), 0)
    palette.putpalette([9, 9, 9])
    assert saved(palette, "x.png", transparency=0).getpixel((0, 0)) == (255, 255, 255)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image = photo(32, 32)
    assert psnr(saved(image, "x.png", icc_profile=srgb), image) >= 50
    assert psnr(saved(image, "x.png", icc_profile=swapped), np.asarray(image)[..., ::-1]) >= 50
    assert saved(image, "x.png", icc_profile=b"damaged") == image


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(iris, side):
    photo(8, 8).save("x.png")
    data = bytearray(Path("x.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("x.png").write_bytes(data)
    iris("-p", "a cat", "-i", "x.png").refused(1, "x.png", "megapixels")


def test_what_is_not_a_whole_picture_is_refused(iris):
    Path("x.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    iris("-p", "a cat", "--init", "x.png").refused(1, "not a picture")
    photo(99, 99).save("x.png")
    Path("x.png").write_bytes(Path("x.png").read_bytes()[:-999])
    iris("-p", "a cat", "--init", "x.png").refused(1, "truncated")


def framed(**settings):
    notes = []
    return canvas.make_canvas(Request(**settings), canvas.Limits(1024, 16, 1024 * 1024), notes.append), " ".join(notes)


@pytest.mark.parametrize(
    ("source", "settings", "size", "words"),
    [
        ((333, 201), {}, (333, 201), ""),
        ((333, 201), {"width": 666}, (666, 402), "scaled from 333x201 to 666x402"),
        ((333, 201), {"height": 100}, (166, 100), "is scaled from"),
        ((333, 201), {"width": 200, "height": 200}, (200, 200), "cropped"),
        ((16, 32), {}, (64, 128), "is scaled from"),
        ((4000, 3000), {}, (2364, 1773), "is scaled from"),
        ((333, 201), {"circular_y": True}, (333, 201), "resampling"),
    ],
)
def test_every_change_of_framing_is_said(source, settings, size, words):
    frame, notes = framed(init=Image.new("RGB", source), **settings)
    assert frame.size == frame.drawn_size == size
    assert words in notes if words else not notes


@pytest.mark.parametrize(
    ("sources", "settings", "size", "references"),
    [
        ([(3000, 2000)], {}, (1254, 836), [(1264, 848)]),
        ([(3000, 2000)], {"width": 512}, (512, 341), [(1264, 848)]),
        ([(3001, 2000)], {"width": 1920, "height": 1280}, (1920, 1280), [(1920, 1280)]),
        ([(2000, 2000)], {"width": 2304, "height": 1024}, (2304, 1024), [(1536, 1536)]),
        ([(2100, 2100)], {"width": 4096}, (4096, 4096), [(2032, 2032)]),
        ([(1200, 1200)], {"width": 2048}, (2048, 2048), [(1200, 1200)]),
        ([(1200, 1200)] * 2, {"width": 2048}, (2048, 2048), [(1024, 1024)] * 2),
        ([(1200, 1200)], {"width": 2048, "reference_size": 1024}, (2048, 2048), [(1024, 1024)]),
        ([(1200, 1200)], {"reference_size": 1536}, (1200, 1200), [(1200, 1200)]),
    ],
)
def test_kleins_lone_reference_follows_a_larger_output(exact, sources, settings, size, references):
    request = Request(inputs=[Image.new("L", each) for each in sources], **settings)
    frame = canvas.make_canvas(request, exact._limits(request), print)
    assert (frame.size, [each.size for each in frame.references]) == (size, references)
    assert exact.resolve(request).result_size == size


def test_references_are_extended_not_cropped():
    image = photo(70, 90)
    frame, notes = framed(inputs=[image, Image.new("RGB", (2048, 2048))])
    assert [reference.size for reference in frame.references] == [(80, 96), (1024, 1024)]
    assert frame.references[0].crop((5, 3, 75, 93)) == image
    assert frame.size == (70, 90)
    assert notes.count("scaled") == 1


@given(st.integers(64, 200), st.integers(64, 200), st.booleans(), st.booleans())
def test_the_canvas_round_trip_keeps_the_picture_and_its_seams(width, height, wrap_x, wrap_y):
    y, x = np.mgrid[:height, :width]
    wave = 128 + 60 * np.sin(x * 2 * np.pi / width) + 60 * np.sin(y * 2 * np.pi / height)
    image = Image.fromarray(wave.round().astype(np.uint8)).convert("RGB")
    frame, _ = framed(init=image, circular_x=wrap_x, circular_y=wrap_y)
    assert frame.init.width % 16 == frame.init.height % 16 == 0
    assert np.abs(np.asarray(frame.finish(frame.init), int) - image).max() <= (2 if wrap_x or wrap_y else 0)


@pytest.mark.slow
def test_strength_runs_from_the_picture_to_none_of_it(exact, oracle):
    import torch

    def image(**settings):
        return exact.generate(Request("a cat", steps=2, seed=0, **settings)).image

    source = photo(64, 64)
    with torch.no_grad():
        z = oracle.vae.encode(oracle.image_processor.preprocess(source)).latent_dist.mode()
        rebuilt = oracle.image_processor.postprocess(oracle.vae.decode(z).sample)[0]
    scores = [psnr(image(init=source, strength=strength), rebuilt) for strength in (1e-9, 0.1, 0.4, 0.75)]
    assert scores[0] >= 60
    assert scores == sorted(scores, reverse=True)
    assert image(init=source, strength=1) == image()


@pytest.mark.parametrize("flags", [[], ["--circular"], ["--vae-tile-size", 64, "--strength", 0.5]])
def test_a_mask_leaves_the_rest_unchanged(iris, flags):
    source, mask = photo(101, 75), Image.new("RGBA", (101, 75), (255, 255, 255, 0))
    mask.paste("white", (21, 13, 66, 50))
    source.save("in.png")
    mask.save("mask.png")
    assert iris("-p", "a cat", "--init", "in.png", "--mask", "mask.png", "-s", 2, "-o", "x.png", *flags).status == 0
    changed, inside = (pixels("x.png") != np.asarray(source)).any(axis=2), np.asarray(mask)[..., 3] > 0
    assert not changed[~inside].any()
    assert changed[inside].mean() > 0.99


def test_the_latent_outside_a_mask_ends_as_the_pictures_own(exact, monkeypatch):
    latents, decode = [], Generation.decode
    monkeypatch.setattr(
        Generation, "decode", lambda *a: latents.append(exact._ops.unpatchify(a[1].view(4, 4, -1))) or decode(*a)
    )
    mask = Image.new("L", (64, 64))
    mask.paste(255, (9, 24, 10, 33))
    for settings in ({"strength": 1e-9}, {"mask": mask}):
        exact.generate(Request("a cat", init=photo(64, 64), steps=2, **settings))
    assert ((latents[0] - latents[1]).abs().amax(2) > 1e-4).nonzero().tolist() == [[3, 1], [4, 1]]


def test_weights_in_a_prompt_are_mentioned_once(small):
    events = []
    pipeline = Pipeline(small, backend="cpu", dtype="f32", on_event=events.append)
    for _ in range(2):
        pipeline.generate(Request("a (cat:1.3)", init=photo(64, 64), strength=0))
    assert ["(cat:1.3)" in text for text in notices(events, "picture")] == [True]


def test_useless_masks_are_refused():
    with pytest.raises(IrisError, match="repaint nothing"):
        framed(init=photo(64, 64), mask=Image.new("L", (64, 64)))
    with pytest.raises(IrisError, match="one shape"):
        framed(init=photo(64, 64), mask=Image.new("L", (64, 128), 255))
