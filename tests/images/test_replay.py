import hashlib
import io
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import foreign
import numpy as np
import pytest
from checkpoints import KEY, TRANSFORMER, factors, kohya_names, rewrite
from helpers import IRIS, JSON, environment, photo, pixels
from hypothesis import given
from hypothesis import strategies as st
from mock_hub import COMMIT, serve
from PIL import Image, PngImagePlugin

from iris_cli import IrisError, Request
from iris_cli.hub import repos
from iris_cli.images import a1111, format1, formats, metadata, replay
from iris_cli.model_settings import ModelSettings

PROMPT = 'un "café" 猫\nSteps: 9, it\'s $HOME \\ \x1b[0m'
ORIGIN = metadata.Origin("klein-4b", False, "0123456789abcdef", {}, "cpu", None, "cpu", "f32", None)


def record(**settings):
    return metadata.describe(
        Request(**{"width": 64, "height": 64, "steps": 1, "seed": 0, "guidance": 1.0} | settings), ORIGIN
    )


def forge(path, content):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("iris", json.dumps(content))
    photo(8, 8).save(path, pnginfo=texts)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_from_remakes_the_identical_file(iris, tmp_path, monkeypatch, suffix):
    for name in ("a", "b", "mask"):
        photo(80, 64, ord(name[0])).convert("L" if name == "mask" else "RGB").save(f"{name}.png")
    pictures = ("-i", tmp_path / "a.png", "--init", "b.png", "--mask", "mask.png", "--strength", 0.9)
    flags = "-s 2 -g 2.5 --negative-prompt dog --power-alpha 1.5 --rng torch --circular-x --vae-tiling --dtype f32"
    done = iris("-p", PROMPT, *pictures, *flags.split(), "--backend", "torch", "--count", 2, "-o", f"x.{suffix}")
    second = Path(done.out.split()[1]).absolute()
    assert str(tmp_path.parent).encode() not in second.read_bytes()
    monkeypatch.delenv("IRIS_MODEL")
    monkeypatch.chdir(tmp_path.parent)
    assert iris("--from", second, "-o", tmp_path / f"again.{suffix}").status == 0
    assert (tmp_path / f"again.{suffix}").read_bytes() == second.read_bytes()


@pytest.mark.slow
def test_the_printed_command_remakes_it(iris, small):
    shutil.copytree(small, "small")
    assert iris("-p", PROMPT, "-s", 1, "--linear", "--tile", "-o", "a.png").status == 0
    out = iris("info", "a.png").out
    assert "\x1b" not in out
    command = out.splitlines()[-1].replace("iris", " ".join(IRIS), 1)
    shell = None if sys.platform == "win32" else "bash"
    subprocess.run(
        f"{command} -o b.png", shell=True, executable=shell, check=True, env=environment(), capture_output=True
    )
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


def test_flags_override(iris):
    iris("-p", "a cat", "-s", 1, "-S", 3, "--power-alpha", 3, "-W", 80, "-o", "a.png")
    iris("--from", "a.png", "-p", "a dog", "--linear", "-o", "b.png")
    settings = json.loads(iris("info", "b.png", "--json").out)["settings"]
    assert [settings[name] for name in ("prompt", "seed", "width", "schedule")] == ["a dog", 3, 80, "linear"]


@pytest.mark.slow
def test_one_side_keeps_the_shape(iris):
    def size(*flags):
        return pixels(iris("--from", "a.png", *flags).out.strip()).shape[1::-1]

    iris("-p", "a cat", "-s", 1, "-W", 96, "-H", 64, "-o", "a.png")
    photo(64, 80).save("tall.png")
    Path("rows.csv").write_text("prompt,height\na dog,96\n")
    assert [size("-W", 144), size("-H", 128), size("-f", "rows.csv")] == [(144, 96), (192, 128), (144, 96)]
    assert [size("-W", 80, "-H", 80), size("--init", "tall.png")] == [(80, 80), (64, 80)]
    iris("--from", "a.png", "-W", 64).refused(2, "43", "-H")
    iris("-p", "a cat", "--init", "tall.png", "-H", 64).refused(2, "51x64", "-W")


def test_base_brings_its_defaults_to_a_replay(iris):
    iris("-p", "a cat", "-o", "a.png")
    assert json.loads(iris("--from", "a.png", "--base", "-s", 1, "--json").out)["guidance"] == 4


def test_it_asks_for_what_it_cannot_find(iris, spare):
    photo(64, 64, 77).save("in.png")
    iris("-d", spare, "-p", "a cat", "-s", 1, "--init", "in.png", "-o", "a.png")
    Path("in.png").rename("moved.png")
    assert iris("--from", "a.png", "-o", "found.png").status == 0
    Path("away").mkdir()
    Path("moved.png").rename("away/moved.png")
    iris("--from", "a.png").refused(1, "bytes", "--init")
    photo(64, 64, 1).save("in.png")
    iris("--from", "a.png").refused(1, "has changed")
    spare = spare.rename("elsewhere")
    iris("--from", "a.png", "--init", "away/moved.png").refused(1, "spare", "-d")
    assert iris("--from", "a.png", "--init", "away/moved.png", "-d", spare, "-o", "b.png").status == 0
    assert np.array_equal(pixels("a.png"), pixels("b.png"))
    rewrite(spare / TRANSFORMER, lambda tensors: [tensor.mul_(1.5) for tensor in tensors.values()] and tensors[KEY])
    assert "aren't the weights" in iris("--from", "a.png", "--init", "away/moved.png", "-d", spare).err


def test_metadata_is_untrusted(iris, monkeypatch):
    monkeypatch.setattr(repos, "download", lambda *_: pytest.fail("a download began"))
    photo(64, 64).save("secret.png")
    entry = {"sha256": "../../../secret.png", "size": 1}
    good = record()
    for content, words in (
        (good | {"model": "stranger/model"}, "-d"),
        (good | {"model": "/etc"}, "-d"),
        (good | {"fingerprint": "../../../etc/passwd"}, "damaged"),
        (good | {"format": 3}, "newer Iris"),
        (good | {"settings": good["settings"] | {"output": "/tmp/x.png"}}, "damaged"),
        (good | {"settings": good["settings"] | {"width": 10**9}}, "--width"),
        (good | {"settings": good["settings"] | {"init": entry}}, "damaged"),
    ):
        forge("x.png", content)
        iris("--from", "x.png").refused(1, words)
    iris("info", "secret.png").refused(1, "no settings")
    assert sorted(path.name for path in Path().iterdir()) == ["secret.png", "x.png"]


@given(st.data(), JSON | st.dictionaries(st.sampled_from(["size", "sha256"]), JSON))
def test_any_damaged_field_parses_whole_or_is_refused(data, value):
    content = record(prompt="a cat")
    part = data.draw(st.sampled_from([content, content["settings"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    try:
        forge("x.png", content)
        found = replay.Replay(Path("x.png"))
    except IrisError as error:
        assert "x.png" in str(error)
    else:
        assert found.command().startswith("iris generate")
        assert "Steps: " in a1111.write(found.record)


def test_a_prompt_too_long_for_jpeg_is_refused_first(iris):
    iris("-p", "猫" * 9000, "-o", "x.jpg").refused(2, ".png")


def test_a_replay_names_another_version(iris):
    assert iris("-p", "a cat", "-s", 1, "-o", "new.png").status == 0
    assert "differ" not in iris("--from", "new.png").err
    made = formats.read_record(Path("new.png")) | {"iris": "0.1.0\x1b[2J"}
    Path("old.png").write_bytes(formats.encode(photo(64, 64), made, Path("old.png")))
    done = iris("--from", "old.png", "-o", "again.png")
    assert "old.png was made by Iris 0.1.0" in done.err and "\x1b" not in done.err
    assert Path("again.png").read_bytes() == Path("new.png").read_bytes()


def test_strict_refuses_other_rounding(iris):
    iris("-p", "a cat", "-s", 1, "--backend", "cpu", "--dtype", "f32", "-o", "a.png")
    assert iris("--from", "a.png", "--strict").status == 0
    iris("--from", "a.png", "--strict", "--backend", "torch").refused(1, "cpu backend", "--strict")
    iris("--from", "a.png", "--strict", "--dtype", "bf16").refused(1, "f32", "--strict")
    forge("old.png", formats.read_record(Path("a.png")) | {"iris": "0.1.0"})
    iris("--from", "old.png", "--strict").refused(1, "0.1.0", "--strict")


@pytest.mark.slow
def test_upscale_enlarges_the_images_own_pixels(iris):
    photo(64, 64, 31).save("in.png")
    iris("-p", "a cat", "-s", 1, "--circular", "-i", "in.png", "--init", "in.png", "-o", "pick.png")
    Path("in.png").unlink()
    assert iris("--from", "pick.png", "--upscale", 1.5, "-o", "large.png").status == 0
    settings = formats.read_record(Path("large.png"))["settings"]
    assert settings["init"]["size"] == Path("pick.png").stat().st_size
    assert [settings[name] for name in ("prompt", "circular_y", "strength", "inputs")] == ["a cat", True, 0, []]
    assert iris("--from", "large.png", "-o", "again.png").status == 0
    assert Path("again.png").read_bytes() == Path("large.png").read_bytes()
    assert iris("--from", "large.png", "--upscale", 2, "--upscale-strength", 0, "-o", "larger.png").status == 0
    assert [pixels(name).shape[0] for name in ("large.png", "larger.png")] == [96, 192]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--upscale 1.25 --upscale-strength 0.5 -i in.png --reference-size 64",
        "--init in.png --outpaint 0,8,16,0 --mask mask.png --mask-invert --mask-blur 1.5 --mask-crop 0",
    ],
)
def test_edits_replay_from_the_image_and_from_its_command(iris, flags):
    photo(80, 72).save("in.png")
    Image.linear_gradient("L").resize((80, 72)).save("mask.png")
    assert iris("-p", "a cat", "-s", 1, *flags.split(), "-o", "a.png").status == 0
    assert iris("--from", "a.png", "-o", "b.png").status == iris(*printed_command(iris), "-o", "c.png").status == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes() == Path("c.png").read_bytes()


def printed_command(iris):
    words = shlex.split(iris("info", "a.png").out.splitlines()[-1], posix=sys.platform != "win32")
    assert "--from" not in words
    return [word.strip('"') for word in words[1:]]


def write_lora(small, path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return foreign.write(kohya_names(factors(foreign.read(small, "transformer"), seed)), path)


def test_loras_and_parts_in_other_folders(iris, small):
    data = Path(write_lora(small, "mine/loras/ink.safetensors", 41)).read_bytes()
    shutil.copytree(small / "vae", "mine/vae/other")
    iris("-p", "a cat <lora:mine/loras/ink.safetensors:0.5>", "-s", 1, "--vae", "mine/vae/other", "-o", "a.png")
    digest = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()[:12]
    text = Image.open(io.BytesIO(Path("a.png").read_bytes())).info["parameters"]
    assert text.startswith("a cat <lora:ink:0.5>\n") and f'Lora hashes: "ink: {digest}"' in text
    assert iris(*printed_command(iris), "-o", "b.png").status == 0
    Path("mine").rename("moved")
    write_lora(small, "ink.safetensors", 42)  # another LoRA of that name
    assert iris("--from", "a.png", "--model-path", "moved", "-o", "c.png").status == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes() == Path("c.png").read_bytes()


def test_another_tools_lora_is_found_by_name(small):
    path = Path(write_lora(small, "models/loras/ink.safetensors", 0)).absolute()
    texts = PngImagePlugin.PngInfo()
    texts.add_text("parameters", "a cat <lora:styles/Ink:0.5>\nSteps: 1, Seed: 1, RNG: CPU")
    photo(8, 8).save("x.png", pnginfo=texts)
    found = replay.Replay(Path("x.png"), ["models"])
    assert found.row_fields()["lora"] == list(found.model_settings(ModelSettings()).lora) == [f"{path}:0.5"]
    assert found.check(ORIGIN, ModelSettings(strict=True)) == []


@pytest.mark.slow
def test_from_asks_for_the_commit_that_was_used(command, small, built, tmp_path, monkeypatch):
    with serve(small, tmp_path / "hub", monkeypatch) as hub:
        assert command("-d", "klein-4b", "-p", "a cat", "-s", 1, "-W", 64, "-H", 64, "-o", "a.png").status == 0
        hub.commits["b" * 40], hub.refs = hub.files, {"main": "b" * 40}
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "another machine"))
        assert f"-d klein-4b@{COMMIT} " in command("info", "a.png").out.replace('"', "")
        assert command("--from", "a.png", "-o", "b.png").status == 0
        assert Path("a.png").read_bytes() == Path("b.png").read_bytes()

        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "a third"))
        assert command("--from", "a.png", "-d", "klein-4b").status == 0
        hub.requests = []  # the later commit is now known to have the same weights
        assert (command("--from", "a.png", "--strict").status, hub.requests) == (0, [])


def test_a_row_may_name_other_loras_but_not_meet_other_weights():
    def made(fingerprint, *loras, vae="1"):
        files = [{"part": "lora", "name": name, "fingerprint": own * 16, "scale": 1} for name, own in loras]
        parts = {"vae": vae * 16, "lora": fingerprint * 16}
        return record() | {"fingerprint": fingerprint * 16, "parts": parts, "files": files}

    def check(now):
        return replay.of_origin(made("a", ("ink", "1")), Path("rows")).check_record(now, ModelSettings(), ORIGIN)

    assert check(made("a", ("ink", "1"))) == check(made("b", ("oil", "2"))) == check(made("c")) == []
    for now, words in ((made("d", ("ink", "2")), "LoRAs"), (made("e", ("ink", "1"), vae="2"), "weights")):
        with pytest.raises(IrisError, match=f"the {words} that Iris finds"):
            check(now)


@pytest.mark.parametrize(
    ("side", "count", "shift", "want"),
    [(2048, 1, None, 1024), (1024, 1, None, None), (2048, 2, None, None), (2048, 1, format1.FLUX3_SHIFT, None)],
)
def test_format_1_keeps_its_small_lone_reference(side, count, shift, want):
    old = record(width=side, height=side) | {"format": 1}
    old["settings"]["inputs"] = [{"name": "in.png", "sha256": "0" * 64}] * count
    origin = ORIGIN._replace(format1={"fingerprint": "", "files": {}, "shifts": [shift, shift]})
    assert format1.complete(metadata.parse(json.dumps(old), Path("x")), origin)["settings"]["reference_size"] == want
    assert format1.with_old_defaults(old["settings"], Request(), origin)["reference_size"] == want


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_the_json_of_info_is_a_row(iris, small, whole):
    lora = write_lora(small, "away/ink.safetensors", 43)
    photo(300, 40, 44).save("away/in.png")
    flags = ["-s", "1", "--init", "away/in.png", "--outpaint", "8", "--sigmas", "0.9", "--circular-x"]
    assert iris("-p", " a cat\n", *flags, "--lora", f"{lora}:0.5", "-o", "a.png").status == 0
    row = json.loads(iris("info", "a.png", "--json").out)
    Path("rows.jsonl").write_text(json.dumps(row if whole else row["settings"]))
    assert iris("-f", "rows.jsonl", "-o", "b.png").status == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    photo(300, 40, 45).save("away/in.png")
    done = iris("-f", "rows.jsonl")
    assert done.status and "in.png isn't here or has changed" in done.err
