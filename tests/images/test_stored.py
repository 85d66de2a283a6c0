"""What earlier releases wrote still opens, replays and resumes. tests/stored holds their files, of the demo model."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, pixels
from measure import psnr
from PIL import ExifTags, Image, PngImagePlugin

from iris_cli import Pipeline, Request
from iris_cli.hub.catalog import DEMO
from iris_cli.images.formats import read_record, stored_record
from iris_cli.images.saving import is_own

STORED = ROOT / "tests/stored"
BATCH = ["-d", "demo", "-f", "rows.csv", "-o", "out", "-W", 64, "-H", 64, "-s", 2, "--resume"]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_format_1_opens(iris, suffix):
    settings = read_record(path := STORED / f"format1.{suffix}")["settings"]
    assert [settings[name] for name in ("prompt", "seed", "strength", "circular_x")] == ["a café 猫", 42, 0.5, True]
    assert (settings["sampler"], settings["shift"]) == ("euler", None)
    assert "--init in.png" in iris("info", path).out
    assert json.loads(iris("info", path, "--json").out)["format"] == 1


@pytest.fixture(params=["format1-batch", "format2-batch"])
def folder(request, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, "copy"))


def test_a_folder_replays(iris, folder):
    for path in sorted(Path("out").glob("*.png")):
        assert iris("--from", path, "-o", "again.png").status == 0
        assert psnr(pixels("again.png"), pixels(path)) >= 60
        assert b"in.png" not in Path("again.png").read_bytes()


def test_a_folder_resumes(iris, folder):
    assert iris(*BATCH)[:2] == (0, "")
    gone = Path("out/00004-red-brick-wall.png")
    before = pixels(gone.rename("before.png"))
    assert iris(*BATCH, "--dtype", "f32")[:2] == (0, f"{gone.as_posix()}\n")
    assert psnr(pixels(gone), before) >= 60
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("a cat,,,\n", ""))
    assert iris(*BATCH)[:2] == (0, "")


def test_an_old_image_is_iris_own(iris, folder):
    assert iris("-p", "a", "-s", 1, "-o", "out/00001-a-cat.png").out == "out/00001-a-cat.png\n"


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_an_old_image_is_the_users_once_it_is_converted(suffix):
    path = STORED / f"format1.{suffix}"
    assert is_own(path)
    with Image.open(path) as image:
        (exif := Image.Exif())[ExifTags.Base.ImageDescription] = stored_record(path)
        image.save("edited.jpg", exif=exif)
    assert read_record(Path("edited.jpg"))["migrated"] and not is_own(Path("edited.jpg"))


def test_a_format_1_note_leads_to_the_folder_and_not_to_the_hub(iris):
    image, model = STORED / "format1-folder.png", shutil.copytree(DEMO, Path("models/klein-4b")).absolute()
    note = Path(os.environ["IRIS_CACHE"], "models", json.loads(stored_record(image))["fingerprint"])
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(os.fsencode(model))
    assert iris("--from", image, "-o", "again.png").status == 0  # its prompt has a <lora:> tag, which was drawn as text
    assert psnr(pixels("again.png"), pixels(image)) >= 60
    with (model / "vae/diffusion_pytorch_model.safetensors").open("r+b") as file:
        file.seek(-3_000_000, os.SEEK_END)
        file.write(bytes(3_000_000))
    iris("--from", image).refused(1, "aren't those", "-d")


@pytest.mark.slow
def test_flux3_keeps_the_defaults_that_it_had(iris, made):
    folder = made("flux3", False)[0]
    pipeline = Pipeline(folder)
    result = pipeline.generate(Request("a cat", width=64, height=64, steps=2, seed=1, shift=6.93, guidance=3.5))
    old = {name: value for name, value in result.metadata.items() if name not in ("local", "parts")}
    new = ("shift", "distilled", "sampler", "sigmas", "variation", "variation_seed")
    old["settings"] = {name: value for name, value in old["settings"].items() if name not in new}
    texts = PngImagePlugin.PngInfo()
    texts.add_text("iris", json.dumps(old | {"format": 1, "fingerprint": pipeline.origin.format1["fingerprint"]}))
    result.image.save("00001-a-cat.png", pnginfo=texts)
    assert iris("--from", "00001-a-cat.png", "-d", folder, "-o", "again.png").status == 0
    assert (pixels("again.png") == result.image).all()
    Path("rows.txt").write_text("a cat\n")
    batch = "-d", folder, "-f", "rows.txt", "-W", 64, "-H", 64, "-s", 2, "--resume"
    assert (iris(*batch).out, iris(*batch, "--shift", 16).out) == ("", "00001-a-cat-2.png\n")
