"""docs/recipes.md, run as it is written."""

import io
import runpy
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from helpers import environment, not_on_windows, pixels
from PIL import Image
from recipes import PAGE, follow, make_inputs, read_recipes, write_files
from starlette.testclient import TestClient

from iris_cli.images.formats import read_record

RECIPES = read_recipes()
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_demo(monkeypatch):
    monkeypatch.setenv("IRIS_MODEL", "demo")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("inputs")):
        make_inputs()
    return folder


@pytest.mark.parametrize(
    ("title", "folder", "count", "side"),
    [
        ("A set of seamless textures", "textures", 4, 128),
        ("A LoRA at five strengths", "ink", 5, 128),
        ("A folder of photos, edited", "edited", 3, 128),
        ("Explore, pick and enlarge", "large", 2, 256),
        ("Samplers against steps", "grid", 12, 128),
        ("Widen a picture, and repair a spot", "repairs", 3, 128),
    ],
)
def test_a_job(inputs, title, folder, count, side):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    assert not any(follow(recipe := RECIPES[title]))
    images = [pixels(path) for path in Path(folder).iterdir()]
    assert [image.shape for image in images] == [(side, side, 3)] * count
    assert len({image.tobytes() for image in images}) >= count - 2  # the samplers agree on a single step
    assert pixels(recipe.sheet).size > count * 128 * 128 * 3
    assert (PAGE.with_suffix("") / recipe.sheet).is_file()


@not_on_windows("it has no make")
def test_the_makefile_redoes_only_what_was_rejected():
    def make():
        path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
        subprocess.run(recipe.commands[0], check=True, env=environment(PATH=path))
        return {path.stem: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("assets").rglob("*.png")}

    write_files(recipe := RECIPES["An asset set in a Makefile"])
    first, table = make(), Path("assets.csv")
    table.write_text(
        table.read_text().replace("icons/ship,", "icons/ship,2").replace("hero,a", "new,a dog,new,\nhero,a")
    )
    second = make()
    assert [name for name in sorted(second) if second[name] != first.get(name)] == ["new", "ship"]
    assert second["ship"][0] != first["ship"][0]
    shutil.rmtree("assets")
    assert {name: each[0] for name, each in make().items()} == {name: each[0] for name, each in second.items()}


def test_the_web_handler():
    write_files(RECIPES["A web handler"])
    client = TestClient(runpy.run_path("web.py")["app"])
    reply = client.get("/draw", params={"prompt": "a cat <lora:web.py>"})
    assert Image.open(io.BytesIO(reply.content)).format == "WEBP"
    (saved := Path("reply.webp")).write_bytes(reply.content)
    assert read_record(saved)["settings"]["prompt"] == "a cat <lora:web.py>"
    assert client.get("/draw", params={"prompt": "cat " * 5000}).status_code == 400
