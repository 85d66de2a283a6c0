"""`iris shell`: its language, a script on a pipe, and a person at a terminal."""

import io
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import foreign
import numpy as np
import pytest
from checkpoints import factors
from helpers import IRIS, environment, needs_pty, not_on_windows, photo, pixels
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from safetensors.torch import save_file

from iris_cli import IrisError, Request
from iris_cli.cli.shell.language import COMMANDS, Command, Default, Draw, Reference, parse
from iris_cli.cli.shell.loop import Completions
from iris_cli.hub.model_paths import ModelPaths
from iris_cli.images.formats import read_record


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("  ", None),
        (" a cat for $5! ", Draw("a cat for $5!")),
        ("512x256 a cat", Draw("a cat", (512, 256))),
        ("a cat 512X256", Draw("a cat", (512, 256))),
        ("4x4 truck, 16x16", Draw("4x4 truck, 16x16")),
        ("512x256", Command("size", (512, 256))),
        ("$ in blue", Draw("in blue", None, (None,))),
        ("$1$3 $ 64x64 both", Draw("both", (64, 64), (1, 3, None))),
        ("64x64 $2 it", Draw("it", (64, 64), (2,))),
        ("!explore 3 $1 a cat 64x80", Draw("a cat", (64, 80), (1,), 3)),
        ("! SEED  -1", Command("seed", Default)),
        ("!power 1.5", Command("power", 1.5)),
        ("!load 'my cat.png'", Command("load", "my cat.png")),
        pytest.param(
            r"!load my\ cat\ \(2\).png",
            Command("load", "my cat (2).png"),
            marks=not_on_windows("its backslashes part folders"),
        ),
        ("!save out/", Command("save", ("out/", False))),
        ("!save --overwrite my cat.png", Command("save", ("my cat.png", True))),
        ("!sampler DPM++ 2M", Command("sampler", "dpmpp-2m")),
        ("!vae_tile_size default", Command("vae-tile-size", Default)),
        ("!exit", Command("quit")),
        (" Exit ", Command("quit")),
        ("quit", Command("quit")),
        ("HELP", Command("help")),
        ("exit sign", Draw("exit sign")),
        ("!init $2", Command("init", Reference(2))),
        ("!lora none", Command("lora", ())),
        (
            "!lora ink, wash:0.5; 'my styles/oil.safetensors':2",
            Command("lora", ("ink, wash:0.5", "my styles/oil.safetensors:2")),
        ),
        ("!lora <lora:ink:0.5>, <lora:oil:1>", Command("lora", ("ink:0.5", "oil:1"))),
    ],
)
def test_the_language(line, meaning):
    assert parse(line) == meaning


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("!sead 1", "did you mean !seed"),
        ("!", "!help"),
        ("!steps 257", "1 to 256"),
        ("!guidance nan", "a number"),
        ("!size 512", "512x512"),
        ("9000x512 a cat", "4096"),
        ("!explore 101 a cat", "1 to 100"),
        ("!explore 3", "a prompt"),
        ("!load", "FILE"),
        ("!linear on", "no argument"),
        ("a cat --ar 16:9", "--ar"),
        ("!seed 1.024", "whole number"),
        ("$1", "prompt is missing"),
        ("$" * 17 + " all", "16"),
        ("x" * 100_001, "100,000"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_name_their_remedy(line, words):
    with pytest.raises(IrisError, match=re.escape(words)):
        parse(line)


PIECES = [*(f"!{name} " for name in COMMANDS), *"!$ x\t'~0-.²\0\u2028", "1", "64", "64x64", "cat", "9" * 5000]


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_line_has_a_meaning_or_a_message(line):
    try:
        meaning = parse(line)
    except IrisError as error:
        assert ";" in str(error) or ", not " in str(error)
    else:
        assert (meaning is None) == (not line.strip())
        assert not isinstance(meaning, Draw) or (meaning.prompt and meaning.prompt in line)


SIDES = st.integers(64, 4096)


@given(st.text(), st.tuples(SIDES, SIDES), st.lists(st.none() | st.integers(1, 999), max_size=16), st.booleans())
def test_a_prompt_is_kept_as_typed(text, size, references, size_last):
    words = [f"a{text}z", "{}x{}".format(*size)][:: 1 if size_last else -1]
    line = " ".join([*(f"${number or ''}" for number in references), *words])
    assert parse(line) == Draw(f"a{text}z", size, tuple(references))


@pytest.fixture
def shell(iris, monkeypatch):
    def call(*lines, flags=()):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(lines).encode(errors="surrogateescape")))
        )
        return iris("shell", "--backend", "cpu", "--dtype", "f32", "-o", "out", *flags)

    return call


def test_settings_edits_and_files(shell, exact):
    photo(96, 64).save("my photo.jpg")
    done = shell(
        *("!seed 7", "!steps 1", "!size 80x64", "!guidance 2", "!power 3", "a cat"),
        *("!power", "!guidance 0", "!load my photo.jpg", "$ a dog", "$1 $2 both 64x80", "!save best.webp", "!save"),
        *("!linear", "!explore 2 a cat", "!quit", "never drawn"),
    )
    first, dog, both, *explored = done.out.split()
    assert (done.status, both) == (0, "out/00004-both.png")
    for path, prompt, settings in (
        (first, "a cat", {"width": 80, "height": 64, "guidance": 2, "schedule": "power", "power_alpha": 3}),
        (dog, "a dog", {"inputs": ["my photo.jpg"]}),
        (both, "both", {"inputs": [first, "my photo.jpg"], "width": 64, "height": 80}),
        (explored[1], "a cat", {"width": 80, "height": 64, "schedule": "linear", "seed": 8}),
    ):
        assert np.array_equal(pixels(path), exact.generate(Request(prompt, **{"seed": 7, "steps": 1} | settings)).image)
    assert re.findall(r"that is \$(\d)", done.err) == list("123456")
    assert Path("both-7.png").read_bytes() == Path(both).read_bytes()
    assert read_record(Path("best.webp")) == read_record(Path(both))


def test_save_destroys_nothing_and_load_copies_nothing(shell):
    photo(64, 64).save("photo.jpg")
    before = Path("photo.jpg").read_bytes()
    done = shell(
        "!steps 1",
        "!load photo.jpg",
        "$ a",
        "!save photo.jpg",
        "!save x.png",
        "b",
        "!save x.png",
        "!load x.png",
        "$ c",
        "!save x.png",
    )
    assert re.findall(r"^iris: (\S+) is read.*--overwrite", done.err, re.MULTILINE) == ["photo.jpg", "x.png"]
    assert (Path("photo.jpg").read_bytes(), read_record(Path("x.png"))["settings"]["prompt"]) == (before, "b")
    assert sorted(map(Path.as_posix, Path("out").iterdir())) == done.out.split()
    assert shell("!steps 1", "!metadata none", "a", "!save --overwrite photo.jpg").status == 0
    assert Path("photo.jpg").read_bytes() != before


def test_every_setting_has_its_command(shell, exact):
    photo(64, 64).save("in.png")
    lines = (
        "!seed 1",
        "!sigmas 1,0.5",
        "!sampler heun",
        "!circular",
        "!circular-y",
        "!init in.png",
        "!rng torch",
        "!rng default",
    )
    want = Request("a cat", seed=1, sigmas=(1, 0.5), sampler="heun", circular_x=True, init="in.png")
    assert np.array_equal(pixels(shell(*lines, "a cat").out.strip()), exact.generate(want).image)


@pytest.mark.slow
def test_the_editing_settings_take_numbered_images(shell, exact):
    photo(64, 64).convert("L").save("mask.png")
    Path("saved.toml").write_text("seed = 1\nupscale-strength = 0.8")
    done = shell(
        *(
            "a cat",
            "!size 96x80",
            "!init $1",
            "!upscale 1.5",
            "a cat",
            "!upscale default",
            "!outpaint 16,0,0,0",
            "a cat",
        ),
        *("!outpaint default", "!mask-invert", "!mask mask.png", "!mask-blur 2", "!mask-crop 8", "a cat"),
        *("!init default", "a cat"),
        flags=("--config", "saved.toml", "-s", 1),
    )
    first, *edits = done.out.split()
    masked = {"mask": "mask.png", "mask_invert": True, "mask_blur": 2, "mask_crop": 8}
    larger = {"upscale": 1.5, "upscale_strength": 0.8}
    for path, settings in zip(edits, (larger, {"outpaint": (16, 0, 0, 0)}, masked), strict=True):
        want = exact.generate(Request("a cat", seed=1, steps=1, init=first, **settings))
        assert np.array_equal(pixels(path), want.image)
    assert {"outpaint: 16,0,0,0", "mask-invert: on (once there is !mask)"} < set(done.err.splitlines())
    assert done.err.endswith("iris: !mask needs a picture to start from; add !init IMAGE\n")


@pytest.fixture
def loras(small):
    Path("models/loras").mkdir(parents=True)
    pairs = factors(foreign.read(small, "transformer"))
    for name, sign in (("ink", 1), ("oil paint", -1)):
        tensors = {f"transformer.{key}.lora_B.weight": sign * up for key, (up, _) in pairs.items()}
        tensors |= {f"transformer.{key}.lora_A.weight": down for key, (_, down) in pairs.items()}
        save_file(tensors, f"models/loras/{name}.safetensors")


def test_loras_change_while_the_model_stays_loaded(shell, exact, loras):
    done = shell(
        *("a cat", "!lora oil paint:0.5", "!lora gone", "a cat", "a cat <lora:ink:2>", "!lora none", "a cat"),
        *("!lora default", "!lora", "a cat <lora:gone:1>"),
        flags=("-S", 1, "-s", 1, "--model-path", "models", "--lora", "ink", "-v"),
    )
    ink, oil = "models/loras/ink.safetensors", "models/loras/oil paint.safetensors:0.5"
    wanted = [
        exact.generate(Request("a cat", seed=1, steps=1, lora=each)) for each in ([ink], [oil], [oil, f"{ink}:2"], [])
    ]
    assert done.out.split() == [f"out/0000{number}-a-cat.png" for number in "1234"]
    assert [pixels(path).tobytes() for path in done.out.split()] == [each.image.tobytes() for each in wanted]
    assert len({each.image.tobytes() for each in wanted}) == 4
    assert re.findall("^lora: (.*)", done.err, re.MULTILINE) == [
        "oil paint.safetensors:0.5",
        "none",
        *["ink.safetensors:1"] * 2,
    ]
    assert (done.err.splitlines().count("load"), len(re.findall("^iris: .*gone", done.err, re.MULTILINE))) == (1, 2)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("!sam", ["!sampler"]),
        ("!sampler eu", ["euler", "euler-a"]),
        ("!mask mod", ["els"]),
        ("!lora ink:2; OI", ["oil paint"]),
        ("a cat <lora:i", ["ink"]),
        ("a mod", []),
    ],
)
def test_tab(loras, line, offers):
    found = Completions(ModelPaths([Path("models")])).get_completions(Document(line), CompleteEvent())
    assert [each.text for each in found] == offers


def test_wildcards_follow_each_images_seed(shell):
    done = shell("!explore 4 {a|b|c}{d|e|f}", "help", "exit", "never drawn", flags=("-S", 0, "-s", 1, "--wildcards"))
    assert [read_record(Path(path))["settings"]["prompt"] for path in done.out.split()] == ["cf", "af", "cf", "ae"]


def test_formats_and_names(shell):
    done = shell(
        *("a cat", "!save copy.jpeg", "!save", "!name ../{seed}", "!name {sead}", "!format webp"),
        *("!name {model}/{index:02}-{input}-{steps}", "$ b", "!name default", "!format default", "c"),
        flags=("-S", 1, "-s", 1, "--format", "jpg", "--name", "{prompt}.{width}"),
    )
    assert done.out.split() == ["out/a-cat.64.jpg", "out/small/02-a-cat.64-1.webp", "out/00003-c.png"]
    assert len({Path(each).read_bytes() for each in ("out/a-cat.64.jpg", "copy.jpeg", "a-cat-1.jpg")}) == 1
    assert len(re.findall("^iris: ", done.err, re.MULTILINE)) == 2


def test_a_repeated_prompt_is_not_encoded_again(shell):
    lines = shell("!steps 1", "a cat", "a dog", "80x64 a cat", "$1 a dog").err.splitlines()
    assert (lines.count("text"), lines.count("decode")) == (2, 4)


def test_settings_are_reported_and_pictures_shown(shell):
    done = shell("!size", "!steps", "!seed", "!sigmoid", "!flowmatch", "!flowmatch", "!zoom 2", "!help")
    assert done.err.splitlines()[1:8] == [
        *("size: 64x64 (the model's)", "steps: 4 (the model's)", "seed: random"),
        *("schedule: sigmoid", "schedule: flowmatch", "schedule: the model's", "zoom: 2"),
    ]
    assert all(f"  !{name} " in done.err for name in COMMANDS)
    shown = [shell("!steps 3", *switches, "a cat").err.count("▀") for switches in ([], ["!show"], ["!show-steps"])]
    assert shown == [0, shown[1], 3 * shown[1]] != [0, 0, 0]


def test_a_fault_ends_only_its_line(shell):
    faults = (
        ["$ a cat", "!save", "!load gone.png", "caf\udce9"],
        ["$2 a cat", "$0 a cat", "!save x.gif", "!save no/x.png"],
    )
    done = shell("\ufeff!steps 1", *faults[0], "a cat", *faults[1], "$1 a dog")
    assert (done.status, done.out.split()) == (1, ["out/00001-a-cat.png", "out/00002-a-dog.png"])
    assert len(re.findall("^iris: ", done.err, re.MULTILINE)) == 8


@pytest.mark.slow
@needs_pty
def test_at_a_terminal(small, exact, tmp_path):
    import termios

    leader, follower = os.openpty()
    termios.tcsetwinsize(follower, (24, 100))
    history, seen = Path(os.environ["IRIS_CACHE"], "shell-history"), b""
    photo(64, 64).save("my photo.png")
    history.write_text("\n# an earlier day\n+!seed 41\n")

    def expect(pattern):
        nonlocal seen
        while not (match := re.search(pattern, seen)):
            assert select.select([leader], [], [], 60)[0], seen
            seen += os.read(leader, 65536)
        seen = seen[match.end() :]
        return match

    def enter(keys, pattern):
        expect(rb"iris>")
        os.write(leader, keys)
        return expect(pattern)

    # Ctrl-C becomes a signal only for a process whose controlling terminal this is.
    command = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])", *IRIS]
    env = environment(TERM="xterm", TMPDIR=str(tmp_path), PROMPT_TOOLKIT_NO_CPR="1")
    with subprocess.Popen([*command, "-d", small], stdin=follower, env=env) as process:
        try:
            os.close(follower)
            enter(b"\x1b[A", rb"!seed 41")
            os.write(leader, b"\r")
            expect(rb"seed: 41")
            enter(b"!ste\t", rb"ps")
            os.write(leader, b" 256\r")
            expect(rb"steps: 256")
            enter(b"512x512 a cat\r", rb"denoise step \d+/256")
            os.write(leader, b"\x03")
            expect(rb"cancelled")
            enter(b"!load my p\t", rb"hoto\.png")
            os.write(leader, b"\r")
            expect(rb"that is \$1")
            enter(b"half a thought\x03", rb"\x1b\[\?2004l")
            enter(b"!steps 1\r", rb"steps: 1\r")
            path = enter(b"$ a cat\r", rb"(/\S+\.png)\s+that is \$2")[1].decode()
            enter(b"\x04", rb"\x1b\[\?2004l")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(leader)
    assert sorted(tmp_path.glob("iris-*/*")) == [Path(path)]
    assert read_record(Path(path))["settings"]["seed"] == 41
    assert "+512x512 a cat" in history.read_text()
