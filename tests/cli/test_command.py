import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import IRIS, environment, needs_pty, not_on_windows, pixels
from measure import psnr
from PIL import Image

import iris_cli
from iris_cli import Block, Notice, Phase, Preview, Request, Step, files
from iris_cli.cli.display import Display
from iris_cli.cli.options import DisplayOptions


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["generate", "-h"], 0),
        (["-p", "x", "-W", "5"], 2),
        (["--nope"], 2),
        (["-p", "x", "-o", "a.gif"], 2),
    ],
)
def test_help_and_usage_errors_import_nothing_slow(arguments, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *IRIS[1:], *arguments], capture_output=True, text=True, env=environment()
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "click" in imported
    assert not imported & {"torch", "numpy", "PIL", "huggingface_hub", "tqdm"}


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        *((f"-W {width}", "--width") for width in ("63", "4097", "wide")),
        *((f"-s {steps}", "--steps") for steps in (0, 257)),
        *((f"-g {guidance}", "--guidance") for guidance in ("nan", "inf", -1)),
        ("-S -2", "--seed"),
        ("--count 0", "--count"),
        ("--linear --sigmoid", "different schedules"),
        ("--linear --power-alpha 2", "different schedules"),
        ("--power-alpha nan", "--power-alpha"),
        ("--strength 0.5", "--init"),
        ("--mask m.png", "--init"),
        ("--negative-prompt dog", "--guidance"),
        ("--resume", "-f"),
        ("-f x.txt", "-f"),
        ("-v -q", "-q"),
        ("--zoom 2", "--show"),
        ("-i a.png " * 17, "16"),
        ("--backend tpu", "--backend"),
    ],
)
def test_usage_errors(iris, flags, word):
    iris("-p", "a cat", *flags.split()).refused(2, word)
    assert listing() == []


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("-d /no/such/folder", "/no/such/folder"),
        ("-d .", "model_index.json"),
        ("-o missing/x.png", "no folder missing"),
        pytest.param("-o /proc/x.png", "/proc/x.png", marks=not_on_windows("it has no /proc")),
        pytest.param("-o /dev/null/", "/dev/null", marks=not_on_windows("it has no /dev")),
        (f"-o {'x' * 300}.png", "can't write" if sys.platform == "win32" else "too long"),
        ("-i gone.png", "gone.png"),
        ("--device toaster", "toaster"),
        ("--device cuda:99", "cuda:99"),
        ("--backend cuda --device cpu", "cuda"),
    ],
)
def test_failures_before_the_work(iris, flags, word):
    iris("-p", "a cat", *flags.split()).refused(1, word)
    assert listing() == []


def test_prompts_past_the_limits(iris):
    iris("-p", "x" * 100_001).refused(2, "100,000")
    iris("-p", "caf\udce9").refused(2, "UTF-8")
    iris("-p", "cat " * 4100).refused(2, "tokens", "limit is 4096")
    iris("-p", "a", "-g", 2, "--negative-prompt", "cat " * 4100).refused(2, "limit is 4096")


def test_an_iris_c_command_line(iris, small):
    flags = "-W 80 -H 64 -s 1 -S 7 -g 0 --power-alpha 1.5 -m --no-mmap --allow-large-images --no-license-info -q"
    done = iris("--dir", small, "-p", "a cat", "-o", "x.ppm", "--blas-threads", torch.get_num_threads(), *flags.split())
    assert done == (0, "x.ppm\n", "")
    assert Path("x.ppm").read_bytes().startswith(b"P6\n80 64\n")


def test_json_count_and_seeds(iris):
    lines = [
        json.loads(line) for line in iris("-p", "a cat", "-s", 1, "-S", 5, "--count", 2, "--json").out.splitlines()
    ]
    assert [(line["path"], line["seed"]) for line in lines] == [("a-cat-5.png", 5), ("a-cat-6.png", 6)]
    assert lines[0].keys() >= {"path", "prompt", "seed", "width", "height", "steps", "backend", "seconds"}
    assert lines[0]["seconds"].keys() >= {"load", "text", "denoise", "decode", "save"}
    assert iris("-p", "a cat", "-s", 1, "-S", 6).out == "a-cat-6-2.png\n"
    assert np.array_equal(pixels("a-cat-6.png"), pixels("a-cat-6-2.png"))
    assert not np.array_equal(pixels("a-cat-5.png"), pixels("a-cat-6.png"))
    assert iris("-p", "a cat", "-s", 1, "--count", 2, "-o", "x.jpg").out.split() == ["x-00001.jpg", "x-00002.jpg"]


def test_a_random_seed_is_reported(iris):
    seeds = {re.search(r"seed (\d+)", iris("-p", "a cat", "-s", 1, *flags).err)[1] for flags in ([], ["-S", -1])}
    assert listing() == sorted(f"a-cat-{seed}.png" for seed in seeds)
    assert len(seeds) == 2


def test_verbose_times_add_up(iris):
    err = iris("-p", "a cat", "-v").err
    times = {name.strip(): float(value) for name, value in re.findall(r"^(.+?) +([\d.]+) ms$", err, re.MULTILINE)}
    steps = [times.pop(f"step {number}") for number in (1, 2, 3, 4)]
    assert re.search(r"model small, backend \w+, device \w+", err)
    assert sum(steps) == pytest.approx(times["denoise"], abs=0.3)  # each is rounded to 0.1 ms
    assert times.keys() >= {"start", "text", "decode", "save"}
    assert times.pop("total") >= sum(times.values()) - 0.5


@pytest.mark.parametrize("verbose", [False, True])
def test_the_memory_plan_is_shown_only_with_v(capsys, verbose):
    for topic in ("plan", "memory"):
        Display(DisplayOptions(verbose=verbose))(Notice(topic, topic))
    assert capsys.readouterr().err == "note: plan\n" * verbose + "note: memory\n"


def test_any_size_and_any_unicode(iris, small):
    shutil.copytree(small, "модель 🐱")
    done = iris("-d", "модель 🐱", "-p", "../猫 & कुत्ता/\n🐱", "-S", 1, "-s", 1, "-W", 65, "-H", 99, "-o", "图片/é")
    assert done.out == "图片/é/猫-कुत्ता-1.png\n"
    assert pixels(done.out.strip()).shape == (99, 65, 3)


def test_base_changes_the_defaults(exact):
    plain, base = exact.resolve(Request()), exact.resolve(Request(base=True))
    assert (plain.steps, plain.guidance, base.steps, base.guidance) == (4, 1, 50, 4)


@pytest.mark.slow
def test_embeddings_stand_for_a_prompt(iris, oracle):
    oracle.encode_prompt("a cat")[0].detach().numpy().tofile("text.bin")
    for name, source in (("a.png", ("-e", "text.bin")), ("b.png", ("-p", "a cat"))):
        assert iris(*source, "-S", 1, "-s", 1, "-g", 2, "--dtype", "f32", "-o", name).status == 0
    assert psnr(pixels("a.png"), pixels("b.png")) >= 60
    Path("text.bin").write_bytes(b"1234")
    iris("-e", "text.bin").refused(1, "rows of 96")


def test_events_and_cancelling(exact):
    events, request = [], Request("events", steps=2, guidance=2, seed=0)
    result = exact.generate(request, events.append, previews=True)
    assert [event.name for event in events if isinstance(event, Phase)][-3:] == ["text", "denoise", "decode"]
    denoise = events[events.index(Phase("denoise", 2)) + 1 : events.index(Phase("decode"))]
    blocks = [Block(index, 8) for index in range(1, 9)]
    assert [event for event in denoise if not isinstance(event, Preview)] == [*blocks, Step(1, 2), *blocks, Step(2, 2)]
    assert [event.image.size for event in denoise if isinstance(event, Preview)] == [(64, 64)]
    with pytest.raises(FrozenInstanceError):
        events[0].name = "other"

    def cancel(event):
        if event == Block(3, 8):
            raise LookupError

    with pytest.raises(LookupError):
        exact.generate(request, cancel)
    assert exact.generate(request).image == result.image


def test_the_public_names():
    names = "Block Download Event IrisError Notice Phase Pipeline Preview Request Result Step"
    assert all(getattr(iris_cli, name) for name in names.split())
    with pytest.raises(iris_cli.IrisError, match=r"^steps must"):
        Request(steps=True)


@pytest.mark.slow
@needs_pty
def test_bars_at_a_terminal_and_ctrl_c(small, exact):
    import termios

    leader, follower = os.openpty()
    termios.tcsetwinsize(follower, (24, 100))
    command = [*IRIS, "-d", small, "-p", "a cat", "-s", "256", "-W", "512", "-H", "512", "-o", "x.png"]
    with subprocess.Popen(command, stderr=follower, env=environment()) as process:
        os.close(follower)
        seen = b""
        while not re.search(rb"denoise step \d+/256 +\d+%\|.*block \d/4", seen):
            seen += os.read(leader, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while chunk := os.read(leader, 4096):
                seen += chunk
    os.close(leader)
    assert process.returncode == 130
    assert b"interrupted" in seen
    assert b"Traceback" not in seen
    assert listing() == []


def test_an_interrupted_write_keeps_the_old_file(monkeypatch):
    Path("x.png").write_text("old")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    for write in (files.write_over, files.write_new):
        with pytest.raises(KeyboardInterrupt):
            write(Path("x.png"), b"newer")
    assert (listing(), Path("x.png").read_text()) == (["x.png"], "old")


def test_a_file_system_without_links_still_overwrites_nothing(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert [files.write_new(Path("x.png"), b"").name for _ in range(2)] == ["x.png", "x-2.png"]


def test_the_library_saves(exact):
    exact.generate(Request("a cat", steps=1)).save("x.webp")
    with Image.open("x.webp") as image:
        assert (image.format, image.size) == ("WEBP", (64, 64))


def test_doctor_and_models(iris):
    done = iris("doctor")
    assert done.status == 0
    assert all(re.search(rf"{name} +(\d+) of \1 op cases pass", done.out) for name in ("cpu", "torch"))
    assert re.search(r"klein-9b +34.7 GB +non-commercial, gated +no", iris("models").out)
