"""What Iris writes for other tools, and what is left of its record after they have rewritten the file."""

import hashlib
import html
import io
import json
import zlib
from pathlib import Path

import numpy as np
import piexif
import piexif.helper
import pytest
from helpers import photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from iris_cli import Request
from iris_cli.images import a1111, formats, lora_hash, metadata, png, saving
from iris_cli.tags import Verbatim

ORIGIN = metadata.Origin("klein-4b", False, "0123456789abcdef", {}, "cpu", None, "cpu", "f32", None)
LORA = {"part": "lora", "name": "ink.v2.safetensors", "fingerprint": "0" * 16, "scale": 0.8, "hash": "0123456789ab"}


def record(files=(), **settings):
    request = Request(**{"width": 64, "height": 64, "steps": 1, "seed": 0, "guidance": 1.0} | settings)
    return metadata.describe(request, ORIGIN._replace(files=files))


def encoded(content, kind):
    return formats.encode(photo(8, 8), content, kind)


def test_the_text_that_other_tools_read():
    content = record([LORA], prompt="猫\nin ink", negative_prompt="a dog", seed=42, guidance=4.0, rng="torch")
    want = (
        "猫\nin ink <lora:ink.v2:0.8>\nNegative prompt: a dog\n"
        "Steps: 1, Sampler: Euler, CFG scale: 4, Seed: 42, Size: 64x64, Model: klein-4b, RNG: CPU, "
        f'Lora hashes: "ink.v2: 0123456789ab", Version: Iris {content["iris"]}'
    )
    info = Image.open(io.BytesIO(encoded(content, "png"))).info
    assert (info["parameters"], info["iris:seed"]) == (want, "42")
    for kind in ("jpeg", "webp"):  # as AUTOMATIC1111 reads it
        exif = piexif.load(Image.open(io.BytesIO(encoded(content, kind))).info["exif"])
        assert piexif.helper.UserComment.load(exif["Exif"][piexif.ExifIFD.UserComment]) == want


PROMPTS = st.lists(st.text(max_size=5) | st.sampled_from(["\nSteps: 9, a: 1, b: 2", "\nNegative prompt: "])).map(
    "".join
)


@given(PROMPTS, PROMPTS, st.sampled_from(["png", "jpg", "webp"]))
def test_any_prompt_survives_each_format(tmp_path_factory, prompt, negative, suffix):
    path, content = tmp_path_factory.getbasetemp() / f"any.{suffix}", record(prompt=prompt, negative_prompt=negative)
    path.write_bytes(encoded(content, path))
    assert formats.read_record(path) == content
    text = a1111.write(content)
    assert sum(line.startswith("Steps: ") for line in text.split("\n")) == 1
    assert text.count("Negative prompt:") == bool(negative)
    assert a1111.split(text)["Prompt"].split() == prompt.replace("\0", " ").split()


def test_a_loras_hash_is_of_its_tensors_and_is_computed_once(monkeypatch):
    path, computed, compute = Path("a.safetensors"), [], lora_hash._compute
    monkeypatch.setattr(lora_hash, "_compute", lambda path: computed.append(path) or compute(path))
    for count, tensors in enumerate((b"tensors", b"other tensors"), 1):
        path.write_bytes((2).to_bytes(8, "little") + b"{}" + tensors)
        lora_hash.begin([path, Path("missing")])
        assert metadata.file_entry("lora", path, "0" * 16, scale=1)["hash"] == hashlib.sha256(tensors).hexdigest()[:12]
        monkeypatch.setattr(lora_hash, "_known", {})  # as in the next process
        assert (lora_hash.of(path), len(computed)) == (hashlib.sha256(tensors).hexdigest()[:12], count)


def rewrites(content):
    """As ImageMagick, ExifTool, GIMP, Lightroom and others leave it."""
    text, plain = json.dumps(content), io.BytesIO()
    photo(8, 8).save(plain, "PNG")
    *pixels, end = png.chunks(plain.getvalue())
    exif = Image.open(io.BytesIO(encoded(content, "jpeg"))).info["exif"]
    raw = f"\nexif\n{len(exif):8}\n{exif[:36].hex()}\n{exif[36:].hex()}\n".encode()
    for chunk in (
        (b"tEXt", b"iris\0" + text.encode()),
        (b"zTXt", b"iris\0\0" + zlib.compress(text.encode())),
        (b"iTXt", b"Iris\0\1\0en\0\0" + zlib.compress(text.encode())),
        (b"eXIf", exif[6:]),
        (b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw)),
        (b"tEXt", b"exif:ImageDescription\0" + text.encode()),
    ):
        yield png.join([*pixels, chunk, end])
    alternatives = f"<rdf:Alt>\n <rdf:li xml:lang='x-default'>{html.escape(text)}</rdf:li></rdf:Alt>"
    own_xmp = Image.open(io.BytesIO(encoded(content, "png"))).info["xmp"]
    for kind, options in (
        *((kind, {"exif": exif}) for kind in ("JPEG", "WEBP", "AVIF", "TIFF")),
        ("JPEG", {"exif": piexif.dump(piexif.load(exif))}),
        ("JPEG", {"xmp": f"<dc:description>\n {alternatives}</dc:description>".encode()}),
        ("JPEG", {"xmp": own_xmp}),
        ("WEBP", {"xmp": own_xmp}),
        ("JPEG", {"exif": exif[6:]}),
    ):
        photo(8, 8).save(buffer := io.BytesIO(), kind, **options)
        yield buffer.getvalue()


@pytest.mark.parametrize("index", range(15))
def test_the_record_is_found_after_a_rewrite(index):
    content = record(prompt=Verbatim("""a "café" & <lora:猫:1>, it's\nlate"""))
    Path("x.pic").write_bytes(list(rewrites(content))[index])
    assert formats.read_record(Path("x.pic")) == content


@pytest.mark.parametrize("size", [(1, 1), (5, 64), (33, 65), (70, 200)])
def test_a_png_made_in_strips_holds_its_pixels(size, monkeypatch):
    noise = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 3, 128, 254, 255]), (*size[::-1], 3))
    data = formats.encode(Image.fromarray(noise), record(), "png")
    assert np.array_equal(Image.open(io.BytesIO(data)), noise)
    assert len(zlib.decompress(dict(png.chunks(data))[b"IDAT"])) == noise.size + len(noise)  # it checks the checksum
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    assert formats.encode(Image.fromarray(noise), record(), "png") == data


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize("level", [None, "none"])
def test_a_plain_picture_is_known_as_iris_own(suffix, level):
    (path := Path(f"x.{suffix}")).write_bytes(formats.encode_plain(photo(8, 8), path, level))
    assert saving.is_own(path) and formats.find_record(path) is None
    assert (b"trainedAlgorithmicMedia" in path.read_bytes()) == (level is None)
