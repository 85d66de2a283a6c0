"""`--name`, `--format`, `--quality`, `--dry-run`, `--preview`, `-o -` and `-p -`."""

import io
import subprocess
from datetime import date
from pathlib import Path

import pytest
from helpers import IRIS, environment, json_lines, photo, pixels, written
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from iris_cli import IrisError, files
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.names import Template

QUICK = ("-s", 1, "-S", 7, "-q")


def test_a_template_takes_any_setting(iris, loras):
    photo(64, 64).save("My Photo.v2.jpg")
    template = "{model}/{date}/{index:03d}_{seed}_{Prompt}_{input}_{steps}_{strength}_{lora}"
    before = date.today()
    done = iris(
        "-p", "../A cat!", "--init", "My Photo.v2.jpg", "-S", 7, "--lora", f"{loras[0]}:0.5", "--name", template
    )
    assert written(done)[0] in [
        Path(f"small/{day}/001_7_a-cat_My Photo.v2_4_0.75_ink-0.5.png") for day in (before, date.today())
    ]


def test_images_of_one_run_never_replace_each_other(iris):
    Path("rows.csv").write_text("prompt,name,output\na,,\nb,,\nc,x-2.webp,\nd,x-2,\ne,,x-3\nf,,\n")
    run = ("-f", "rows.csv", "--name", "x", "--overwrite", *QUICK)
    want = ["x.png", "x-2.png", "x-2.webp", "x-2-2.png", "x-3.png", "x-4.png"]
    assert iris(*run).out.split() == want
    assert iris(*run, "--resume").out == ""


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("../{seed}", "inside the output folder"),
        ("/tmp/{seed}", "inside the output folder"),
        ("{sead}", "did you mean {seed}"),
        ("{prompt.__class__}", "can't hold"),
        ("{seed:>999999999}", "pad"),
        ("{seed", "stray brace"),
    ],
)
def test_a_faulty_template_is_refused(iris, template, message):
    iris("-p", "a", "-d", "nowhere", "--name", template).refused(2, message)


@given(st.sampled_from(["prompt", "id", "input", "lora"]), st.text() | st.text("./\\:a ~"))
def test_no_value_leaves_the_folder(field, value):
    try:
        path = Destination("out/").inside(Template(f"{{{field}}}/{{{field}}}.png").fill(lambda _: value))
    except IrisError as error:
        assert "Windows" in str(error)
    else:
        assert (path.parts[0], len(path.parts), ".." in path.parts) == ("out", 3, False)


def test_format_and_quality(iris):
    low, high = (written(iris("-p", "a", *QUICK, "--format", "JPG", "--quality", each))[0] for each in (10, 100))
    assert (low.name, low.stat().st_size < high.stat().st_size) == ("a-7.jpg", True)
    iris("-p", "a", "--quality", 10).refused(2, "--format")
    iris("-p", "a", "--format", "webp", "-o", "a.png").refused(2, "contradicts")


def test_a_dry_run_lists_what_a_run_makes_and_writes_nothing(iris):
    Path("rows.csv").write_text("prompt,output\na,\nb,x/b.jpg\n")
    run = ("-f", "rows.csv", "--count", 2, *QUICK, "-o", "out", "--json")
    listed = json_lines(iris(*run, "--dry-run"))
    assert iris(*run[:-1], "--dry-run").out.splitlines()[0] == "out/00001-a.png: seed 7, a"
    assert list(Path().iterdir()) == [Path("rows.csv")]
    made = json_lines(iris(*run))
    assert listed == [{name: line[name] for name in listed[0] | each} for line, each in zip(made, listed, strict=True)]
    Path(made[1]["path"]).unlink()
    assert json_lines(iris(*run, "--dry-run", "--resume")) == [listed[1]]
    iris("-p", "a", "--negative-prompt", "b", "--dry-run").refused(2, "guidance")


def test_a_dry_run_downloads_nothing(iris):
    done = iris("-p", "a", "-d", "klein-4b", "--dry-run", "--json", "-S", 3)
    assert ([line["seed"] for line in json_lines(done)], "isn't on this machine" in done.err) == ([3], True)
    Path("listed.jsonl").write_text(done.out)
    assert iris("-f", "listed.jsonl", "--dry-run").out == "00001-a.png: seed 3, a\n"


def test_a_preview_is_rewritten_after_each_step(iris, monkeypatch):
    seen, write = [], files.write_over
    monkeypatch.setattr(
        files, "write_over", lambda path, data, **how: seen.append(path.name) or write(path, data, **how)
    )
    for _ in range(2):
        done = iris("-p", "a", *QUICK, "-s", 3, "--preview", "now.png")
    assert (seen.count("now.png"), done.err) == (6, "")
    assert (pixels("now.png") == pixels(written(done)[0])).all()
    photo(64, 64).save("now.png")
    iris("-p", "a", "--preview", "now.png").refused(1, "--overwrite")


@pytest.mark.slow
def test_a_prompt_in_and_an_image_out(iris):
    command = [*IRIS, "-p", "-", "-o", "-", "--format", "webp", *map(str, QUICK)]
    done = subprocess.run(command, input="\ufeffa\r\ncafé\r\n".encode(), capture_output=True, env=environment())
    assert list(Path().iterdir()) == []
    assert Image.open(io.BytesIO(done.stdout)).format == "WEBP"
    assert done.stdout == written(iris("-p", "a\ncafé", "-o", "x.webp", *QUICK))[0].read_bytes()
    iris("-p", "a", "-o", "-", "--count", 2).refused(2, "one image")
    iris("-p", "a", "-o", "-", "--json").refused(2, "standard output")
