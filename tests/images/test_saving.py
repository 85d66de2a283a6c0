"""No file is destroyed, and a shared image gives nothing away."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import needs_symlinks, not_on_windows, photo, pixels
from PIL import Image, PngImagePlugin

from iris_cli import IrisError, Request, files
from iris_cli.images import saving
from iris_cli.images.formats import read_record

CAT = ("-p", "a cat", "-s", 1)
FORMATS = ["png", "jpg", "webp"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--init x.png", "-i x.png", "--init in.png --mask x.png", "--from x.png"])
@pytest.mark.parametrize(
    "output", ["x.png", "./sub/../x.png", pytest.param("link.png", marks=needs_symlinks), "hard.png"]
)
def test_an_input_is_never_replaced_even_if_iris_made_it(iris, flags, output):
    photo(64, 64).save("in.png")
    iris(*CAT, "-S", 1, "-o", "x.png")
    before = Path("x.png").read_bytes()
    Path("sub").mkdir()
    if output == "link.png":
        Path("link.png").symlink_to("x.png")
    os.link("x.png", "hard.png")
    iris(*CAT, *flags.split(), "-o", output).refused(1, "is read", "--overwrite")
    assert Path("x.png").read_bytes() == before


def test_a_replay_keeps_the_input_that_it_found(iris):
    iris(*CAT, "-o", "first.png")
    iris(*CAT, "--init", "first.png", "-o", "second.png")
    iris("--from", "second.png", "-o", "first.png").refused(1, "is read")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [*FORMATS, "ppm"])
@pytest.mark.parametrize("level", ["all", "mark", "none"])
def test_only_its_own_or_an_empty_file_is_replaced(iris, suffix, level):
    path = Path(f"x.{suffix}")
    command = (*CAT, "--metadata", level, "-o", path)
    photo(64, 64).save(path)
    foreign = path.read_bytes()
    iris(*command).refused(1, path, "--overwrite")
    assert path.read_bytes() == foreign
    assert iris(*command, "--overwrite").out == iris(*command).out == f"{path}\n"
    path.write_bytes(b"")
    assert iris(*command).out == f"{path}\n"
    assert [each.name for each in Path().iterdir()] == [path.name]


def test_an_image_that_was_retouched_is_the_users(iris):
    iris(*CAT, "-o", "x.png")
    with Image.open("x.png") as image:
        texts = PngImagePlugin.PngInfo()
        for key, text in image.text.items():
            texts.add_text(key, text)
        image.putpixel((3, 3), (1, 2, 3))
        image.save("x.png", pnginfo=texts)
    assert read_record(Path("x.png"))["settings"]["prompt"] == "a cat"
    iris(*CAT, "-o", "x.png").refused(1, "--overwrite")


def test_overwrite_never_changes_what_a_later_image_reads(iris):
    photo(64, 64).save("x-00001.png")
    iris(*CAT, "--init", "x-00001.png", "--count", 2, "-o", "x.png", "--overwrite").refused(1, "x-00001.png")
    Path("rows.csv").write_text("prompt,init,output\na,,x-00001.png\nb,x-00001.png,\n")
    iris("-f", "rows.csv", "--overwrite").refused(2, "line 2", "is read")
    Path("rows.csv").write_text("prompt,init,output\na,x-00001.png,x-00001.png\n")
    assert iris("-f", "rows.csv", "-s", 1, "--overwrite").out == "x-00001.png\n"


@not_on_windows("its pipes have no names in folders")
def test_a_pipe_is_not_overwritten(iris):
    os.mkfifo("pipe.png")
    iris(*CAT, "-o", "pipe.png", "--overwrite").refused(1, "plain file")


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_image(iris, exact, monkeypatch):
    generate = type(exact).generate
    monkeypatch.setattr(type(exact), "generate", lambda *a, **k: Path("x.png").write_text("mine") and generate(*a, **k))
    done = iris(*CAT, "-o", "x.png", "-q")
    assert (done.out, Path("x.png").read_text(), "x.png exists" in done.err) == ("x-2.png\n", "mine", True)


def test_replacing_keeps_the_permissions_and_syncs_first(monkeypatch):
    path, seen, sync = Path("x.png"), [], os.fsync
    path.write_text("old")
    path.chmod(0o640)
    mode = path.stat().st_mode
    os.utime(path, (0, 0))
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((os.fstat(fd).st_size, path.read_text())) or sync(fd))
    files.write_over(path, b"newer")
    assert (seen, path.read_text(), path.stat().st_mode) == ([(5, "old")], "newer", mode)
    assert path.stat().st_mtime > 0


def test_the_library_is_as_careful(exact):
    photo(64, 64).save("photo.png")
    shutil.copy("photo.png", "other.png")
    result = exact.generate(Request("a cat", steps=1, init="photo.png"))
    for name in ("photo.png", "other.png"):
        with pytest.raises(IrisError, match="overwrite=True"):
            result.save(name)
    for _ in range(2):
        result.save("x.png", metadata="none")
    result.save("other.png", overwrite=True)
    assert (b"a cat" in Path("x.png").read_bytes(), b"a cat" in Path("other.png").read_bytes()) == (False, True)
    with pytest.raises(IrisError, match="all, mark, none"):
        result.save("x.png", metadata="some")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_no_name_of_an_input_or_a_folder_is_written(iris, small, suffix):
    Path("clients/acme").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x010F], exif[0x8825] = "Spycam", {1: "N", 2: (48.0, 51.0, 29.0)}
    photo(64, 64, 5).save("clients/acme/passport.jpg", exif=exif, comment="Spycam", xmp=b"<Spycam/>")
    Image.linear_gradient("L").resize((64, 64)).save("clients/acme/face.png")
    shutil.copytree(small, "clients/acme/mine")
    pictures = "--init clients/acme/passport.jpg -i clients/acme/passport.jpg --mask clients/acme/face.png"
    parts = "-d clients/acme/mine --vae clients/acme/mine/vae"
    assert iris(*CAT, *pictures.split(), *parts.split(), "-o", f"x.{suffix}").status == 0
    data, record = Path(f"x.{suffix}").read_bytes(), read_record(Path(f"x.{suffix}"))
    for word in ("clients", "acme", "passport", "face", "Spycam"):
        assert word.encode() not in data and word.encode("utf-16-be") not in data
    assert record["settings"]["init"]["size"] == Path("clients/acme/passport.jpg").stat().st_size
    assert (record["model"], record["files"][0]["name"]) == ("mine", "vae")
    with Image.open(f"x.{suffix}") as image:
        assert not image.getexif().get_ifd(0x8825)
    assert iris("--from", f"x.{suffix}", "-o", f"y.{suffix}").status == 0
    assert Path(f"y.{suffix}").read_bytes() == data


@pytest.mark.parametrize("folder", [".", "shared"])
def test_an_input_is_found_under_any_name_without_the_cache(iris, folder):
    Path("shared").mkdir()
    photo(64, 64, 6).save("in.png")
    iris(*CAT, "--init", "in.png", "-o", "shared/x.png")
    shutil.rmtree(Path(os.environ["IRIS_CACHE"], "inputs"))
    Path("in.png").rename(Path(folder, "renamed.bin"))
    assert iris("--from", "shared/x.png", "-o", "y.png").status == 0
    assert (pixels("y.png") == pixels("shared/x.png")).all()


def source_type(path):
    with Image.open(path) as image:
        xmp = image.info.get("xmp")
    name = "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType"
    return xmp and next(each.get(name) for each in ElementTree.fromstring(xmp).iter() if each.get(name))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_the_levels_of_metadata(iris, suffix):
    types = "http://cv.iptc.org/newscodes/digitalsourcetype/"
    for level in ("all", "mark", "none"):
        path = Path(iris(*CAT, "--metadata", level, "-o", f"{level}.{suffix}").out.strip())
        assert source_type(path) == (None if level == "none" else types + "trainedAlgorithmicMedia")
        assert (b"a cat" in path.read_bytes()) == (b"Iris" in path.read_bytes()) == (level == "all")
    Image.linear_gradient("L").resize((64, 64)).save("mask.png")
    done = iris(*CAT, "--init", f"all.{suffix}", "--mask", "mask.png", "--json", "-o", f"edit.{suffix}")
    assert source_type(f"edit.{suffix}") == types + "compositeWithTrainedAlgorithmicMedia"
    assert any("lossy" in text for text in json.loads(done.out)["notices"]) == (suffix == "jpg")


@pytest.mark.parametrize("name", ["png", "jpeg", "JPG", "webp"])
def test_a_result_gives_the_bytes_of_its_file(exact, name):
    result = exact.generate(Request("a cat", steps=1))
    result.save(path := Path(f"x.{name}"))
    assert saving.result_bytes(result, name) == path.read_bytes()
    small = saving.result_bytes(result, name, quality=20)
    assert (len(small) < path.stat().st_size) == (name != "png")
    assert b"a cat" in small and b"a cat" not in saving.result_bytes(result, name, "none")


def test_a_bad_format_or_quality_is_refused(exact):
    result = exact.generate(Request("a cat", steps=1))
    with pytest.raises(IrisError, match="'gif'"):
        saving.result_bytes(result, "gif")
    with pytest.raises(IrisError, match="0 to 100"):
        saving.result_bytes(result, "jpeg", quality=101)
